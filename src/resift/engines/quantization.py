"""Int8 arithmetic that does not depend on an engine."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from resift.inputs.sequences import FloatArray

_FLOAT_FRACTIONS = (0, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2)


def iterate_float_layers(sensitivities: Mapping[str, float]) -> Iterator[tuple[str, ...]]:
    """Growing sets of the most sensitive layers, to leave in a higher precision. The first is empty."""
    names = sorted(sensitivities, key=lambda name: -sensitivities[name])
    for count in sorted({round(fraction * len(names)) for fraction in _FLOAT_FRACTIONS}):
        yield tuple(names[:count])


@dataclass(frozen=True)
class QuantizationParams:
    """Static quantization: an input becomes the byte `round(x / scales + zero_point)`."""

    scales: FloatArray
    zero_point: int

    @classmethod
    def from_ranges(cls, ranges: FloatArray) -> QuantizationParams:
        """`ranges` is [3, channels]: each channel's lowest value, highest value and mean magnitude.

        All channels share a scale, except that the few outliers get larger ones, which the weights absorb.
        """
        lowest, highest, _ = ranges
        peaks = np.maximum(np.maximum(-lowest, highest), 1e-6)
        outlier_factors = np.maximum(1, peaks / np.percentile(peaks, 98))
        minimum = min((lowest / outlier_factors).min(), 0)
        scale = (max((highest / outlier_factors).max(), 1e-6) - minimum) / 255
        return cls((outlier_factors * scale).astype(np.float32), round(-minimum / scale))


def estimate_quantization_sensitivity(ranges: FloatArray) -> float:
    """The scale relative to a typical input. The layers where it is largest lose most to static int8."""
    return float(np.median(QuantizationParams.from_ranges(ranges).scales) / max(np.median(ranges[2]), 1e-12))


def compute_pair_safe_scales(weight: FloatArray) -> FloatArray:
    """For each output, the smallest int8 scale at which no two adjacent weights add up to more than 128.

    A CPU without VNNI adds each two adjacent byte products in 16 bits, which then cannot saturate.
    """
    even_size = weight.shape[1] // 2 * 2
    pair_sums = weight[:, 0:even_size:2] + weight[:, 1:even_size:2]
    peaks: FloatArray = np.maximum(np.abs(weight).max(axis=1), np.abs(pair_sums).max(axis=1, initial=1e-28))
    return peaks / np.float32(127)
