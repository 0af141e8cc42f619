"""From the vectors of a sequence's tokens to one vector."""

from dataclasses import dataclass

from resift.engines.native.codegen.simd import Pointer, Value, Variable
from resift.engines.native.codegen.targets import Target
from resift.engines.native.kernels.base import SequenceKernel, WorkItem
from resift.engines.native.kernels.functions import LOG2_E, compute_exp2
from resift.engines.native.kernels.sequences import SequenceView, get_matrix_stride


@dataclass(frozen=True)
class SelectToken(SequenceKernel):
    """The first token's vector, or the `last` one's."""

    size: int
    last: bool

    def emit(self, item: WorkItem, output: Pointer, operands: list[Pointer]) -> None:
        builder = item.builder
        sequence = SequenceView(item, item.index)
        source = sequence.get_lane(
            operands[0], sequence.locate_token(sequence.length - 1 if self.last else 0)
        )
        destination = sequence.get_pooled_lane(output)
        with builder.loop(self.size * builder.tile_size, builder.tile_size) as index:
            destination.store_scalar(index, source.broadcast(index))


@dataclass(frozen=True)
class MeanPooling(SequenceKernel):
    """The mean over tokens. If `weighted`, by the softmax of a second operand, which has one channel."""

    size: int
    weighted: bool

    def get_scratch_size(self, target: Target, max_length: int) -> int:
        return 3 * get_matrix_stride(max_length, target.tile_size)

    def emit(self, item: WorkItem, output: Pointer, operands: list[Pointer]) -> None:
        builder = item.builder
        sequence = SequenceView(item, item.index)
        weights, row = sequence.allocate_matrix(1), sequence.allocate_matrix(1)
        if self.weighted:
            sequence.gather(operands[1], 1, weights)
        else:
            sequence.clear_rows(weights, 1)

        highest = Variable(weights.broadcast(0))
        with builder.loop(sequence.length) as token:
            highest.value = highest.value.maximum(weights.broadcast(token))
        total = Variable(builder.constant(0))
        with builder.loop(sequence.length, builder.lane_count) as token:
            power = compute_exp2((weights[token] - highest.value) * LOG2_E)
            weights[token] = sequence.mask_range(power, token, 0, sequence.length)
            total.value += weights[token]
        factor = total.value.reduce(Value.__add__).reciprocal()

        destination = sequence.get_pooled_lane(output)
        with builder.loop(self.size * builder.tile_size, builder.tile_size) as index:
            sequence.gather(operands[0] + index, 1, row)
            destination.store_scalar(index, sequence.sum_products(row, weights) * factor)
