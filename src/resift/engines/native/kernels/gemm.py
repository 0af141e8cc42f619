"""An int8 product of two float32 matrices that are both quantized on each call, for training.

The shared dimension is split into chunks. Each row of the left matrix, and each column of the right one, has
a scale per chunk. In the terms of `linear.py`, the left matrix is the weights and the right one the
activations, and the same limits keep their sums from overflowing.

Each function takes the address of its int64 arguments, and may run on any number of threads at once. They
claim work items from a counter, which precedes the item count and the other arguments.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from resift.engines.native.codegen.dot_products import accumulate_int8
from resift.engines.native.codegen.simd import Builder, Pointer, Value, Variable
from resift.engines.native.kernels.linear import InputLayout, compute_scales
from resift.engines.native.kernels.matmul import multiply_block, pack_word, wrap_int32

CHUNK_SIZE = 128
_WORD_COUNT = CHUNK_SIZE // 4
CHUNK_ROW_COUNT = _WORD_COUNT + 2
"""A packed chunk has its words, then its scale, then the initial sum that cancels the zero point."""
_LAYOUT = InputLayout(CHUNK_SIZE, "int8", 1, _WORD_COUNT)


@contextmanager
def _claim_items(builder: Builder, address: Value, argument_count: int) -> Iterator[list[Value]]:
    """Loop over the items that this thread claims. Yield the item's index, then the arguments."""
    fields = builder.to_pointer(address)
    item_count, *arguments = (fields.load_int64(1 + index) for index in range(1 + argument_count))
    item = Variable(fields.increment_atomically(0))
    with builder.loop_while(lambda: item.value < item_count):
        yield [item.value, *arguments]
        item.value = fields.increment_atomically(0)


@dataclass(frozen=True)
class PackMatrix:
    """Quantizes [size, depth] values along `depth`. A work item is one chunk of one tile of `size`.

    Arguments: the source, its row stride, `size`, `depth` and the destination. The source is row-major, as
    [size, depth] or, if `is_depth_major`, as [depth, size]. Its rows must be whole tiles.
    The result is [panels, chunks, CHUNK_ROW_COUNT, width], where the width is a block of rows for the left
    matrix, and a tile for the right one.
    """

    is_left: bool
    is_depth_major: bool

    def emit_body(self, builder: Builder, *arguments: Value) -> None:
        tile_size = builder.tile_size
        values = builder.allocate_stack(CHUNK_SIZE * tile_size)
        words = builder.allocate_stack(CHUNK_ROW_COUNT * tile_size)
        with _claim_items(builder, arguments[0], 5) as (item, source, stride, size, depth, destination):
            chunk_count = (depth + (CHUNK_SIZE - 1)) // CHUNK_SIZE
            tile_count = (size + (tile_size - 1)) // tile_size
            tile = item % tile_count if self.is_depth_major else item // chunk_count
            chunk = item // tile_count if self.is_depth_major else item % chunk_count
            matrix = builder.to_pointer(source)
            length = (depth - chunk * CHUNK_SIZE).minimum(CHUNK_SIZE)
            if self.is_depth_major:
                _copy_rows(matrix + (chunk * CHUNK_SIZE * stride + tile * tile_size), stride, length, values)
            else:
                first = matrix + (tile * tile_size * stride + chunk * CHUNK_SIZE)
                _copy_columns(first, stride, size - tile * tile_size, length, values)
            with builder.loop(CHUNK_SIZE * tile_size, builder.lane_count, start=length * tile_size) as index:
                values[index] = builder.constant(0)

            output = builder.to_pointer(destination)
            if self.is_left:
                self._quantize_chunk(values, words)
                _store_blocks(words, output, tile * tile_size, chunk, chunk_count)
            else:
                offset = (tile * chunk_count + chunk) * (CHUNK_ROW_COUNT * tile_size)
                self._quantize_chunk(values, output + offset)

    def _quantize_chunk(self, values: Pointer, output: Pointer) -> None:
        builder = values.builder
        tile_size = builder.tile_size
        target = builder.target

        def load_values(index: Value, column: int) -> Value:
            return values[index * tile_size + column]

        scales = compute_scales(builder, _LAYOUT, load_values, are_weights=self.is_left)
        factors = [scale.reciprocal() for scale in scales]
        zero = builder.constant(0).bitcast()
        zero_points = zero.coerce(wrap_int32(target.zero_point * 0x01010101))
        sums = [Variable(zero) for _ in builder.columns]
        with builder.loop(_WORD_COUNT) as word:
            for column, factor, total in zip(builder.columns, factors, sums, strict=True):
                parts = [load_values(word * 4 + part, column) * factor for part in range(4)]
                packed = pack_word(parts, signed=self.is_left or not target.zero_point)
                output[word * tile_size + column] = packed
                if self.is_left:
                    total.value = accumulate_int8(total.value, zero_points, packed)
        for column, scale, total in zip(builder.columns, scales, sums, strict=True):
            negated = zero - total.value
            if target.accumulates_int16:  # Each half is negated separately.
                negated = negated & 0xFFFF | zero - (total.value & ~0xFFFF)
            output[_WORD_COUNT * tile_size + column] = scale
            output[(_WORD_COUNT + 1) * tile_size + column] = negated


def _store_blocks(
    words: Pointer, output: Pointer, first_row: Value, chunk: Value, chunk_count: Value
) -> None:
    """From a tile of packed rows to blocks of rows."""
    builder = words.builder
    height = builder.target.block_row_count
    with builder.loop(builder.tile_size) as lane:
        row = first_row + lane
        start = output + ((row // height * chunk_count + chunk) * (CHUNK_ROW_COUNT * height) + row % height)
        for index in range(CHUNK_ROW_COUNT):
            start.store_scalar(index * height, words.broadcast(lane + index * builder.tile_size))


def _copy_rows(source: Pointer, stride: Value, row_count: Value, tile: Pointer) -> None:
    builder = source.builder
    with builder.loop(row_count) as row:
        for column in builder.columns:
            tile[row * builder.tile_size + column] = source[row * stride + column]


def _copy_columns(source: Pointer, stride: Value, row_count: Value, length: Value, tile: Pointer) -> None:
    """Each of the source's rows becomes a lane. Spare lanes repeat the last row."""
    builder = source.builder
    lanes = range(builder.lane_count)
    with builder.loop(builder.tile_size, builder.lane_count) as first_lane:
        rows = [source + (first_lane + lane).minimum(row_count - 1) * stride for lane in lanes]
        with builder.loop(length, builder.lane_count) as start:
            for offset, vector in enumerate(builder.transpose_vectors([row[start] for row in rows])):
                tile[(start + offset) * builder.tile_size + first_lane] = vector


@dataclass(frozen=True)
class MultiplyMatrices:
    """Writes left @ right + bias, row-major. A work item is a block of rows within a group of panels.

    Arguments: the packed left and right matrices, the bias, the output, the numbers of its rows and columns,
    the number of chunks, and the panels per group. A group is sized to stay in the cache.
    """

    def emit_body(self, builder: Builder, *arguments: Value) -> None:
        tile_size = builder.tile_size
        height = builder.target.block_row_count
        with _claim_items(builder, arguments[0], 8) as (item, *fields):
            left, right, bias, output = map(builder.to_pointer, fields[:4])
            row_count, column_count, chunk_count, group_size = fields[4:]
            block_count = (row_count + (height - 1)) // height
            block = item % block_count
            first_panel = item // block_count * group_size
            with builder.loop(
                (first_panel + group_size).minimum(column_count // tile_size), start=first_panel
            ) as panel:
                totals = [
                    [Variable(bias[panel * tile_size + x]) for x in builder.columns] for _ in range(height)
                ]
                with builder.loop(chunk_count) as chunk:
                    _add_chunk(
                        left + (block * chunk_count + chunk) * (CHUNK_ROW_COUNT * height),
                        right + (panel * chunk_count + chunk) * (CHUNK_ROW_COUNT * tile_size),
                        totals,
                    )
                for offset, row_totals in enumerate(totals):
                    row = block * height + offset
                    with builder.branch_if(row < row_count):
                        for column, total in zip(builder.columns, row_totals, strict=True):
                            output[row * column_count + panel * tile_size + column] = total.value


def _add_chunk(left: Pointer, right: Pointer, totals: list[list[Variable]]) -> None:
    builder = left.builder
    tile_size = builder.tile_size
    height = len(totals)
    block = multiply_block(
        builder,
        "int8",
        [left.broadcast((_WORD_COUNT + 1) * height + row) for row in range(height)],
        (0, _WORD_COUNT),
        lambda word, column: right[word * tile_size + column],
        lambda word, row: left.broadcast(word * height + row),
    )
    for row, (row_totals, products) in enumerate(zip(totals, block, strict=True)):
        for column, total, product in zip(builder.columns, row_totals, products, strict=True):
            scaled = (product if product.is_float else product.to_float()) * right[
                _WORD_COUNT * tile_size + column
            ]
            total.value += scaled * left.broadcast(_WORD_COUNT * height + row)
