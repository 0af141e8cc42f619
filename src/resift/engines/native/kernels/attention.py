"""The attention kernels. Each copies one sequence's heads to scratch memory, and runs `HeadAttention`."""

from dataclasses import dataclass

from resift.engines.native.codegen.simd import Pointer, Value
from resift.engines.native.codegen.targets import Target
from resift.engines.native.kernels.base import SequenceKernel, WorkItem, round_up
from resift.engines.native.kernels.head_attention import (
    DistanceTable,
    HeadAttention,
    HeadSettings,
    get_scratch_size,
)
from resift.engines.native.kernels.matmul import VALUES_PER_WORD
from resift.engines.native.kernels.sequences import SequenceView


@dataclass(frozen=True)
class Attention(SequenceKernel):
    """Operands: queries, keys and values. A work item is one key head, with all of its query heads.

    With a `distance_stride`, a fourth operand has the tables of `pack_distance_tables`.
    """

    head_count: int
    kv_head_count: int
    settings: HeadSettings
    distance_stride: int = 0

    @property
    def part_count(self) -> int:
        return self.kv_head_count

    def get_scratch_size(self, target: Target, max_length: int) -> int:
        return get_scratch_size(target, max_length, self.settings.head_size, 3)

    def emit(self, item: WorkItem, output: Pointer, operands: list[Pointer]) -> None:
        builder = item.builder
        head_size = self.settings.head_size
        sequence = SequenceView(item, item.index // self.kv_head_count)
        kv_head = item.index % self.kv_head_count
        group_size = self.head_count // self.kv_head_count
        head_stride = head_size * builder.tile_size
        attention = HeadAttention(sequence, self.settings)
        keys, values = (attention.allocate_matrix() for _ in range(2))
        for tensor, matrix in ((operands[1], keys), (operands[2], values)):
            sequence.gather(tensor + kv_head * head_stride, head_size, matrix)
        attention.set_keys(keys, values)
        with builder.loop((kv_head + 1) * group_size, start=kv_head * group_size) as head:
            queries = attention.allocate_matrix()
            sequence.gather(operands[0] + head * head_stride, head_size, queries, skip_prefix=True)
            tables = self._get_tables(attention, operands[3], head) if self.distance_stride else None
            attention.attend(queries, sequence.length - sequence.prefix_length, tables)
            sequence.scatter(queries, head_size, output + head * head_stride)

    def _get_tables(
        self, attention: HeadAttention, tables: Pointer, head: Value
    ) -> tuple[DistanceTable, DistanceTable]:
        stride = self.distance_stride
        word_count = attention.padded_size // VALUES_PER_WORD[self.settings.data_type]
        starts = [tables + (head * 2 + table) * ((word_count + 1) * stride) for table in range(2)]
        keys, queries = (DistanceTable(x, stride, x.broadcast(word_count * stride)) for x in starts)
        return keys, queries


@dataclass(frozen=True)
class PooledAttention(SequenceKernel):
    """A few queries per sequence attend to its tokens, which are both the keys and the values.

    Operands: a pooled tensor of `query_count * size` channels, and the tokens. The output is like the first.
    """

    query_count: int
    size: int

    def get_scratch_size(self, target: Target, max_length: int) -> int:
        return get_scratch_size(target, max(max_length, self.query_count), self.size, 2)

    def emit(self, item: WorkItem, output: Pointer, operands: list[Pointer]) -> None:
        builder = item.builder
        sequence = SequenceView(item, item.index, self.query_count)
        attention = HeadAttention(sequence, HeadSettings(self.size, 1.0, "fp32"))
        queries, tokens = attention.allocate_matrix(), attention.allocate_matrix()
        source, destination = sequence.get_pooled_lane(operands[0]), sequence.get_pooled_lane(output)
        sequence.gather(operands[1], self.size, tokens)
        with builder.loop(self.size) as channel:
            row = queries + channel * sequence.stride
            with builder.loop(round_up(self.query_count, builder.tile_size), builder.lane_count) as query:
                row[query] = builder.constant(0)
            with builder.loop(self.query_count) as query:
                row.store_scalar(query, source.broadcast((query * self.size + channel) * builder.tile_size))
        attention.set_keys(tokens, tokens)
        attention.attend(queries, self.query_count)
        with builder.loop(self.query_count) as query, builder.loop(self.size) as channel:
            result = queries.broadcast(channel * sequence.stride + query)
            destination.store_scalar((query * self.size + channel) * builder.tile_size, result)
