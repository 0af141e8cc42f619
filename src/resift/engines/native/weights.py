"""Quantizing a linear layer's weights, and packing them in the order that the kernel reads them."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from resift.engines.native.codegen.targets import Target
from resift.engines.native.kernels.base import round_up
from resift.engines.native.kernels.head_attention import (
    AttentionType,
    get_magnitude_limit,
    get_padded_head_size,
)
from resift.engines.native.kernels.linear import (
    MAGNITUDE_LIMITS,
    ROTATION_SIZE,
    WEIGHT_NORM_LIMIT,
    InputLayout,
    Layouts,
)
from resift.engines.native.kernels.sequences import get_matrix_stride
from resift.engines.native.memory import allocate_words
from resift.engines.native.rounding import CompensatedRounding
from resift.engines.quantization import compute_pair_safe_scales
from resift.inputs.sequences import FloatArray

_SLICE_SIZE = 2**18
"""Weights that are quantized at a time, so that the temporary arrays stay in the CPU's cache."""
_VARIANCE_FLOOR = 0.25
"""The fraction of the median variance that is added to each channel's. Calibration may not activate it."""


@dataclass(frozen=True)
class InputTransform:
    """(x - centers) / divisors, and a Hadamard rotation if `rotated`. The weights absorb the inverse."""

    centers: FloatArray
    divisors: FloatArray
    rotated: bool = False
    components: FloatArray | None = None
    """The principal components of (x - centers) / divisors, scaled for `CompensatedRounding`."""

    @classmethod
    def make_identity(cls, size: int, rotated: bool = False) -> InputTransform:
        return cls(np.zeros(size, np.float32), np.ones(size, np.float32), rotated)

    @classmethod
    def fit_channels(cls, statistics: FloatArray, weights: list[FloatArray], rotated: bool) -> InputTransform:
        """Equalize each channel's magnitude in the activations and the weights, to minimize the error."""
        weight_squares = np.sum([np.einsum("oi,oi->i", weight, weight) for weight in weights], axis=0)
        variances = statistics[1] + _VARIANCE_FLOOR * np.median(statistics[1]) + 1e-12
        divisors = (variances / (weight_squares + 1e-3 * weight_squares.mean() + 1e-12)) ** 0.25
        components = statistics[2:] / (divisors * np.sqrt(np.mean(variances / divisors**2)))
        return cls(statistics[0], divisors, rotated, components if len(components) else None)

    def transform_rows(
        self, rows: FloatArray, factors: FloatArray | float, row_count: int, layout: InputLayout
    ) -> FloatArray:
        """Multiply by `factors`, pad to [row_count, layout.padded_size], and invert the kernel's rotation."""
        padded = np.zeros((row_count, layout.padded_size), np.float32)
        np.multiply(rows, factors, out=padded[: len(rows), : layout.size])
        if self.rotated:
            _rotate_inputs(padded)
        return padded

    def make_rounding(self, layout: InputLayout) -> CompensatedRounding | None:
        if self.components is None or layout.data_type != "int8":
            return None
        factor = ROTATION_SIZE**0.5 if self.rotated else 1
        components = self.transform_rows(self.components, factor, len(self.components), layout)
        return CompensatedRounding.from_components(components)

    def get_operands(self, layouts: Layouts) -> list[FloatArray]:
        """The multipliers and offsets of `Quantize`."""
        padding = (0, max(layout.padded_size - layout.size for layout in layouts))
        return [np.pad(1 / self.divisors, padding), np.pad(-self.centers / self.divisors, padding)]


def list_packed_sizes(output_size: int, layouts: Layouts, target: Target) -> list[int]:
    """In words, for each layout."""
    return [round_up(output_size, target.block_row_count) * layout.block_word_count for layout in layouts]


def pack_weights(
    weight: FloatArray, bias: FloatArray, transform: InputTransform, layouts: Layouts, target: Target
) -> FloatArray:
    """For each layout, [blocks, block_word_count, block_row_count] words. `weight` is [outputs, inputs]."""
    row_count = target.block_row_count
    sizes = list_packed_sizes(len(weight), layouts, target)
    packed = allocate_words(sum(sizes))
    bias = bias + np.einsum("oi,i->o", weight, transform.centers)
    for layout, part in zip(layouts, np.split(packed.view(np.int32), np.cumsum(sizes)[:-1]), strict=True):
        blocks = part.reshape(-1, layout.block_word_count, row_count)
        block_count = max(1, _SLICE_SIZE // (row_count * layout.size))
        rounding = transform.make_rounding(layout)
        for first_block in range(0, len(blocks), block_count):
            outputs = slice(first_block * row_count, (first_block + block_count) * row_count)
            rows = weight[outputs]
            padded = transform.transform_rows(
                rows, transform.divisors, round_up(len(rows), row_count), layout
            )
            words = _quantize_rows(padded, bias[outputs], rounding, layout, target)
            blocks[first_block : first_block + block_count] = words.reshape(-1, row_count, words.shape[1]).mT
    return packed


def pack_distance_tables(tables: FloatArray, data_type: AttentionType, target: Target) -> FloatArray:
    """From [heads, 2, distances, head_size] to [heads, 2, words + 1, stride], for `DistanceTable`.

    Distance 0 goes in the middle of each row. The last row starts with the table's scale.
    """
    *shape, distance_count, head_size = tables.shape
    stride = get_matrix_stride(distance_count + 1, target.tile_size)
    padded = np.zeros((*shape, stride, get_padded_head_size(head_size, target)), np.float32)
    padded[..., (stride - distance_count + 1) // 2 :, :][..., :distance_count, :head_size] = tables
    scales = np.ones((*shape, 1, 1), np.float32)
    if data_type == "int16":
        scales *= np.abs(tables).max(axis=(2, 3), keepdims=True, initial=1e-15) / get_magnitude_limit(
            head_size
        )
        padded = np.rint(padded / scales).astype(np.int16).view(np.float32)
    packed = allocate_words(scales.size * (padded.shape[3] + 1) * stride).reshape(*shape, -1, stride)
    packed.view(np.int32)[:, :, :-1] = padded.view(np.int32).mT
    packed[:, :, -1:] = scales
    return packed


def _quantize_rows(
    padded: FloatArray,
    bias: FloatArray,
    rounding: CompensatedRounding | None,
    layout: InputLayout,
    target: Target,
) -> NDArray[np.int32]:
    """[outputs, layout.block_word_count], from weights that it overwrites."""
    bias = np.pad(bias, (0, len(padded) - len(bias)))
    scales = _compute_scales(padded, layout, target, rounding_error=1 if rounding else 0.5)
    initial_sums = np.zeros((len(padded), layout.chunk_count), np.int32)
    if layout.data_type == "fp32":
        words = padded.view(np.int32)
    else:
        padded /= scales[:, None]
        if rounding:
            rounding.round_weights(padded)
        words = np.rint(padded, out=padded).astype(layout.data_type).view(np.int32)
    if layout.data_type == "int8":  # The initial sums cancel the activations' zero point.
        halves = _sum_halves(padded, layout) * -target.zero_point
        initial_sums[:] = (
            halves.astype(np.int16).view(np.int32)[..., 0] if target.accumulates_int16 else halves.sum(axis=2)
        )

    chunks = np.dstack([initial_sums, words.reshape(len(padded), layout.chunk_count, -1)])
    constants = np.stack([scales, bias], axis=1).astype(np.float32).view(np.int32)
    return np.hstack([chunks.reshape(len(padded), -1), constants])


def _compute_scales(
    weight: FloatArray, layout: InputLayout, target: Target, rounding_error: float
) -> FloatArray:
    """One per output, NaN where the weights are. Rounding moves a weight by at most `rounding_error`."""
    if layout.data_type == "fp32":
        return np.ones(len(weight), np.float32)
    margin = 1 if rounding_error <= 0.5 else 127 / 125.9
    if layout.data_type == "int8" and target.accumulates_int16:
        squares = _sum_halves(np.square(weight, dtype=np.float64), layout, np.float64)
        norms = np.sqrt(squares.max(axis=(1, 2))).astype(np.float32)
        norm_limit = WEIGHT_NORM_LIMIT - 2 * rounding_error * layout.rounding_norm
        return np.asarray(np.maximum(compute_pair_safe_scales(weight) * margin, norms / norm_limit))
    scales: FloatArray = np.abs(weight).max(axis=1, initial=1e-28) / MAGNITUDE_LIMITS[layout.data_type]
    return scales * margin


def _sum_halves(
    values: NDArray[np.floating], layout: InputLayout, dtype: type = np.int64
) -> NDArray[np.number]:
    """[outputs, chunks, 2]: the sums over the channels that share an int16 accumulator."""
    pairs = values[:, 0::2] + values[:, 1::2]
    chunks = pairs.reshape(len(values), layout.chunk_count, -1)
    return np.stack([chunks[..., half::2].sum(axis=2) for half in range(2)], axis=2).astype(dtype)


@functools.cache
def _make_hadamard() -> FloatArray:
    indices = np.arange(ROTATION_SIZE)
    parities = np.bitwise_count(indices[:, None] & indices) % 2
    return np.where(parities, -1 / ROTATION_SIZE, 1 / ROTATION_SIZE).astype(np.float32)


def _rotate_inputs(weight: FloatArray) -> None:
    """In place, the inverse of the kernel's unnormalized transform."""
    rotated_size = weight.shape[1] // ROTATION_SIZE * ROTATION_SIZE
    blocks = weight[:, :rotated_size].reshape(-1, ROTATION_SIZE) @ _make_hadamard()
    weight[:, :rotated_size] = blocks.reshape(len(weight), rotated_size)
    weight[:, rotated_size:] /= ROTATION_SIZE**0.5
