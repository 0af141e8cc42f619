"""Linear layers: quantizing a tile per token, and multiplying it by packed weights.

Without VNNI, int8 products are summed in int16 over a chunk of up to 128 channels, so that the inner loop has
one multiplication and one addition per 32 products. The sums wrap, so only a chunk's final value must fit. By
the Cauchy-Schwarz inequality it does, for every input, if the activations that share an int16 sum have a norm
of at most `ACTIVATION_NORM_LIMIT`, and their weights of at most `WEIGHT_NORM_LIMIT`. The scales ensure both.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from resift.engines.native.codegen.simd import Builder, Index, Pointer, Value
from resift.engines.native.codegen.targets import Target
from resift.engines.native.kernels.base import Header, TileKernel, WorkItem, round_up
from resift.engines.native.kernels.elementwise import apply_steps
from resift.engines.native.kernels.matmul import (
    VALUES_PER_WORD,
    BlockSum,
    DataType,
    multiply_block,
    pack_word,
)

ACTIVATION_NORM_LIMIT = 200
WEIGHT_NORM_LIMIT = (2**15 - 1) // ACTIVATION_NORM_LIMIT
MAGNITUDE_LIMITS = {"int8": 127, "int16": 4095}
ROTATION_SIZE = 64
"""Channels per Hadamard block."""

_CHUNK_STEP = 4
_MIN_SCALE = 1e-15
"""Below it, the squares in a norm would underflow."""


@dataclass(frozen=True)
class InputLayout:
    """How a linear layer's input channels are packed into words, and the words into chunks."""

    size: int
    data_type: DataType
    chunk_count: int
    chunk_word_count: int

    @classmethod
    def for_target(cls, size: int, data_type: DataType, target: Target, short_sums: bool) -> InputLayout:
        """The chunk size with the least padding and widening among those whose sums cannot overflow."""
        word_count = math.ceil(size / VALUES_PER_WORD[data_type])
        int8_limit = (8 if short_sums else 32) if target.accumulates_int16 else 1024
        limit = {"int8": int8_limit, "int16": 64, "fp32": 1024}[data_type]
        chunk_word_count = min(
            range(_CHUNK_STEP, limit + 1, _CHUNK_STEP),
            key=lambda count: math.ceil(word_count / count) * (count + 2),
        )
        return cls(size, data_type, math.ceil(word_count / chunk_word_count), chunk_word_count)

    @property
    def word_count(self) -> int:
        return self.chunk_count * self.chunk_word_count

    @property
    def padded_size(self) -> int:
        return self.word_count * VALUES_PER_WORD[self.data_type]

    @property
    def rounding_norm(self) -> float:
        """The most that rounding adds to the norm of the values that share an int16 sum."""
        return 0.501 * math.sqrt(2 * self.chunk_word_count)

    @property
    def block_word_count(self) -> int:
        """Per output: each chunk's initial sum and weights, then a scale and a bias."""
        return self.chunk_count + self.word_count + 2


type ChannelLoader = Callable[[Value, int], Value]
type Layouts = tuple[InputLayout, ...]
"""One layout, or two: the second is for the first `Header.INT16_TILE_COUNT` tiles of a batch."""


def make_layouts(size: int, data_types: Iterable[DataType], target: Target, short_sums: bool) -> Layouts:
    return tuple(InputLayout.for_target(size, data_type, target, short_sums) for data_type in data_types)


def _branch_on_layout(item: WorkItem, layouts: Layouts) -> Iterator[InputLayout]:
    """What is emitted for a layout runs only on its own tiles."""
    if len(layouts) == 1:
        yield from layouts
        return
    tile_count = item.load_field(Header.INT16_TILE_COUNT)
    for layout, condition in zip(
        layouts, (item.index + 1 > tile_count, item.index < tile_count), strict=True
    ):
        with item.builder.branch_if(condition):
            yield layout


@dataclass(frozen=True)
class Quantize(TileKernel):
    """The output has `layout.word_count` rows of packed words, then a row of per-token scales.

    Operands: the input x, then `multipliers` and `offsets` of `layout.padded_size` values. What is quantized
    is x * multipliers + offsets, after a Hadamard transform of each whole block if `rotated`.
    """

    layouts: Layouts
    rotated: bool = False

    def get_scratch_size(self, target: Target, max_length: int) -> int:
        return max(layout.padded_size for layout in self.layouts) * target.tile_size * self.rotated

    def emit(self, item: WorkItem, output: Pointer, operands: list[Pointer]) -> None:
        for layout in _branch_on_layout(item, self.layouts):
            self._emit_layout(item, layout, output, operands)

    def _emit_layout(
        self, item: WorkItem, layout: InputLayout, output: Pointer, operands: list[Pointer]
    ) -> None:
        builder = item.builder
        source, multipliers, offsets = operands[:3]

        def load_smoothed(channel: Value, column: int) -> Value:
            # Padding reads the last channel, and has a multiplier of 0.
            row = channel.minimum(layout.size - 1) if layout.size < layout.padded_size else channel
            x = source[row * builder.tile_size + column]
            return x * multipliers.broadcast(channel) + offsets.broadcast(channel)

        load = self._rotate_blocks(item, layout, load_smoothed) if self.rotated else load_smoothed
        scales = compute_scales(builder, layout, load)
        factors = [scale.reciprocal() for scale in scales]
        part_count = VALUES_PER_WORD[layout.data_type]
        signed = layout.data_type == "int16" or not builder.target.zero_point
        with builder.loop(layout.word_count) as word:
            for column, factor in zip(builder.columns, factors, strict=True):
                parts = [load(word * part_count + part, column) * factor for part in range(part_count)]
                packed = parts[0] if layout.data_type == "fp32" else pack_word(parts, signed)
                output[word * builder.tile_size + column] = packed
        for column, scale in zip(builder.columns, scales, strict=True):
            output[layout.word_count * builder.tile_size + column] = scale

    def _rotate_blocks(self, item: WorkItem, layout: InputLayout, load: ChannelLoader) -> ChannelLoader:
        """Write the unnormalized transform to scratch, in two passes of 8-point butterflies."""
        builder = item.builder
        padded_size = layout.padded_size
        rotated_size = padded_size // ROTATION_SIZE * ROTATION_SIZE

        def load_scratch(channel: Value, column: int) -> Value:
            return item.scratch[channel * builder.tile_size + column]

        with builder.loop(rotated_size, ROTATION_SIZE) as block:
            for load_channel, group_step, stride in ((load, 8, 1), (load_scratch, 1, 8)):
                with builder.loop(8) as group:
                    channels = [block + group * group_step + point * stride for point in range(8)]
                    for column in builder.columns:
                        points = _transform_points([load_channel(channel, column) for channel in channels])
                        for channel, point in zip(channels, points, strict=True):
                            item.scratch[channel * builder.tile_size + column] = point
        with builder.loop(padded_size, start=rotated_size) as channel:
            for column in builder.columns:
                item.scratch[channel * builder.tile_size + column] = load(channel, column) * 8
        return load_scratch


def compute_scales(
    builder: Builder, layout: InputLayout, load: ChannelLoader, are_weights: bool = False
) -> list[Value]:
    """For each lane, the smallest scale within the limits of activations, or of weights."""
    if layout.data_type == "fp32":
        return [builder.constant(1) for _ in builder.columns]
    bounds_norms = layout.data_type == "int8" and builder.target.accumulates_int16
    chunk_size = layout.padded_size // layout.chunk_count
    peaks = builder.make_variables(0)
    squared_norms = builder.make_variables(0)
    with builder.loop(layout.padded_size, chunk_size) as first_channel:
        halves = [builder.make_variables(0) for _ in range(2)]
        with builder.loop(first_channel + chunk_size, 4, start=first_channel) as channel:
            for vector, column in enumerate(builder.columns):
                parts = [load(channel + part, column) for part in range(4)]
                # As in `compute_pair_safe_scales`.
                pair_sums = [parts[0] + parts[1], parts[2] + parts[3]] if bounds_norms and are_weights else []
                peaks[vector].value = functools.reduce(
                    Value.max_magnitude, parts + pair_sums, peaks[vector].value
                )
                for part, x in enumerate(parts if bounds_norms else ()):
                    halves[part // 2][vector].value += x * x
        for total, low, high in zip(squared_norms, *halves, strict=True):
            total.value = total.value.maximum(low.value).maximum(high.value)
    norm_limit = WEIGHT_NORM_LIMIT if are_weights else ACTIVATION_NORM_LIMIT
    return [
        (peak.value * (1 / MAGNITUDE_LIMITS[layout.data_type]))
        .maximum(total.value.sqrt() * (1 / (norm_limit - layout.rounding_norm)))
        .maximum(_MIN_SCALE)
        for peak, total in zip(peaks, squared_norms, strict=True)
    ]


def _transform_points(points: list[Value]) -> list[Value]:
    """The Walsh-Hadamard transform, in Sylvester's order."""
    if len(points) == 1:
        return points
    half = len(points) // 2
    low, high = _transform_points(points[:half]), _transform_points(points[half:])
    return [*map(Value.__add__, low, high, strict=True), *map(Value.__sub__, low, high, strict=True)]


@dataclass(frozen=True)
class Linear(TileKernel):
    """Operands: the output of `Quantize`, weights from `pack_weights`, and those of the fused `steps`.

    It reads and writes whole blocks of rows, so up to `block_row_count - 1` channels past `output_size`.
    """

    layouts: Layouts
    output_size: int
    steps: tuple[str, ...] = ()

    def emit(self, item: WorkItem, output: Pointer, operands: list[Pointer]) -> None:
        source, weights, *step_operands = operands
        padded_size = round_up(self.output_size, item.builder.target.block_row_count)
        for layout in _branch_on_layout(item, self.layouts):
            offset = self.layouts.index(layout) * padded_size * self.layouts[0].block_word_count
            self._emit_layout(item.builder, layout, output, source, weights + offset, step_operands)

    def _emit_layout(
        self,
        builder: Builder,
        layout: InputLayout,
        output: Pointer,
        source: Pointer,
        weights: Pointer,
        step_operands: list[Pointer],
    ) -> None:
        row_count = builder.target.block_row_count
        token_scales = source + layout.word_count * builder.tile_size
        with builder.loop(round_up(self.output_size, row_count), row_count) as first_row:
            block = weights + first_row * layout.block_word_count
            sums = BlockSum(builder, layout.data_type, row_count)
            with builder.loop(layout.chunk_count) as chunk:
                sums.add_block(self._multiply_chunk(builder, layout, source, block, chunk))
            constants = block + (layout.block_word_count - 2) * row_count
            for row in range(row_count):
                scale, bias = constants.broadcast(row), constants.broadcast(row_count + row)
                for vector, column in enumerate(builder.columns):
                    index = (first_row + row) * builder.tile_size + column
                    y = sums.get_total(row, vector) * token_scales[column] * scale + bias
                    output[index] = apply_steps(y, self.steps, step_operands, index)

    def _multiply_chunk(
        self, builder: Builder, layout: InputLayout, source: Pointer, block: Pointer, chunk: Index
    ) -> list[list[Value]]:
        row_count = builder.target.block_row_count
        word_count = layout.chunk_word_count
        activations = source + chunk * (word_count * builder.tile_size)
        weights = block + chunk * ((word_count + 1) * row_count)
        return multiply_block(
            builder,
            layout.data_type,
            [weights.broadcast(row) for row in range(row_count)],
            (0, word_count),
            lambda word, column: activations[word * builder.tile_size + column],
            lambda word, row: weights.broadcast((word + 1) * row_count + row),
        )
