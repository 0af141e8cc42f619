"""Token-wise kernels other than linear layers."""

from collections.abc import Sequence
from dataclasses import dataclass

from resift.engines.native.codegen.simd import Index, Pointer, Value
from resift.engines.native.kernels.base import TileKernel, WorkItem
from resift.engines.native.kernels.functions import apply_activation


def apply_steps(x: Value, steps: Sequence[str], operands: Sequence[Pointer], index: Index) -> Value:
    """A step is an activation, or `add` or `multiply`, each of which reads the next operand at `index`."""
    remaining = iter(operands)
    for step in steps:
        if step == "add":
            x += next(remaining)[index]
        elif step == "multiply":
            x *= next(remaining)[index]
        else:
            x = apply_activation(x, step)
    return x


@dataclass(frozen=True)
class Elementwise(TileKernel):
    """Operands: the input, and those of the steps."""

    size: int
    steps: tuple[str, ...]

    def emit(self, item: WorkItem, output: Pointer, operands: list[Pointer]) -> None:
        builder = item.builder
        with builder.loop(self.size * builder.tile_size, builder.lane_count) as index:
            output[index] = apply_steps(operands[0][index], self.steps, operands[1:], index)


@dataclass(frozen=True)
class Norm(TileKernel):
    """LayerNorm, or RMSNorm unless `centered`, of each group of channels. Operands: input, weight, bias."""

    size: int
    group_size: int
    eps: float
    centered: bool

    def emit(self, item: WorkItem, output: Pointer, operands: list[Pointer]) -> None:
        builder = item.builder
        source, weight, bias = operands[:3]
        tile_size = builder.tile_size
        with builder.loop(self.size * tile_size, self.group_size * tile_size) as group:
            sums = builder.make_variables(0)
            with builder.loop(self.group_size if self.centered else 0) as channel:
                for column, total in zip(builder.columns, sums, strict=True):
                    total.value += source[group + channel * tile_size + column]
            means = [total.value * (1 / self.group_size) for total in sums]

            squares = builder.make_variables(0)
            with builder.loop(self.group_size) as channel:
                for column, mean, total in zip(builder.columns, means, squares, strict=True):
                    deviation = source[group + channel * tile_size + column] - mean
                    total.value += deviation * deviation
            factors = [
                (total.value * (1 / self.group_size) + self.eps).sqrt().reciprocal() for total in squares
            ]

            with builder.loop(self.group_size) as channel:
                gain, shift = weight.broadcast(channel), bias.broadcast(channel)
                for column, mean, factor in zip(builder.columns, means, factors, strict=True):
                    index = group + channel * tile_size + column
                    output[index] = (source[index] - mean) * factor * gain + shift


@dataclass(frozen=True)
class Rotary(TileKernel):
    """x * cos + (x with the halves of each head swapped) * sin. Operands: x, cos, sin."""

    size: int
    head_size: int

    def emit(self, item: WorkItem, output: Pointer, operands: list[Pointer]) -> None:
        builder = item.builder
        source, cos, sin = operands[:3]
        half = self.head_size // 2 * builder.tile_size
        with builder.loop(self.size * builder.tile_size, 2 * half) as head:
            with builder.loop(half, builder.lane_count) as index:
                for own, partner in ((index, index + half), (index + half, index)):
                    output[head + own] = source[head + own] * cos[own] + source[head + partner] * sin[own]
