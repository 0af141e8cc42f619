"""Transposing between tiles and row-major arrays: embedding tables, and a program's inputs and outputs."""

from dataclasses import dataclass

from resift.engines.native.codegen.simd import FloatType, Pointer
from resift.engines.native.kernels.base import Header, TileKernel, WorkItem


@dataclass(frozen=True)
class GatherRows(TileKernel):
    """Operands: a table of `size` columns, and each token's row in it. Spare lanes repeat the last token."""

    size: int
    table_type: FloatType = "float32"

    def emit(self, item: WorkItem, output: Pointer, operands: list[Pointer]) -> None:
        builder = item.builder
        table, row_indices = operands[:2]
        last_token = item.load_field(Header.TOKEN_COUNT) - 1
        with builder.loop(builder.tile_size, 4) as first_lane:
            tokens = [item.index * builder.tile_size + first_lane + lane for lane in range(4)]
            starts = [row_indices.load_int32(token.minimum(last_token)) * self.size for token in tokens]
            with builder.loop(self.size) as channel:
                for lane, start in enumerate(starts):
                    x = table.broadcast_element(start + channel, self.table_type)
                    output.store_scalar(channel * builder.tile_size + first_lane + lane, x)


@dataclass(frozen=True)
class StoreRows(TileKernel):
    """Writes its operand to an array of `size` columns, a row per token or, if `pooled`, per sequence."""

    size: int
    pooled: bool

    def emit(self, item: WorkItem, output: Pointer, operands: list[Pointer]) -> None:
        builder = item.builder
        first_row = item.index * builder.tile_size
        row_count = item.load_field(Header.SEQUENCE_COUNT if self.pooled else Header.TOKEN_COUNT)
        with builder.loop((row_count - first_row).minimum(builder.tile_size)) as lane:
            row = output + (first_row + lane) * self.size
            with builder.loop(self.size) as channel:
                row.store_scalar(channel, operands[0].broadcast(channel * builder.tile_size + lane))
