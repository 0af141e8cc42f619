"""Activation functions and exp, as polynomials. Each propagates NaN."""

import math
from collections.abc import Sequence

import numpy as np

from resift.engines.native.codegen.simd import Value

ROUNDING_BIAS = 1.5 * 2**23
"""Adding it to a float32 under 2**22 leaves the rounded integer in the low bits."""
LOG2_E = math.log2(math.e)

_GELU_LIMIT = 4.0


def evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest degree first."""
    result = x.coerce(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def compute_exp2(x: Value, degree: int = 5, shift: int = 0) -> Value:
    """2 ** (x + shift), for x <= 100. The relative error is 1e-4 at degree 3, and 2e-7 at degree 5."""
    fit = np.polynomial.Chebyshev.interpolate(np.exp2, degree, [-0.5, 0.5])
    coefficients = fit.convert(kind=np.polynomial.Polynomial).coef.tolist()
    x = x.maximum(-100)
    biased_exponent = x + (ROUNDING_BIAS + 127 + shift)
    fraction = x - (biased_exponent - (ROUNDING_BIAS + 127 + shift))
    return evaluate_polynomial(fraction, coefficients) * (biased_exponent.bitcast() << 23).bitcast()


def estimate_log2(x: Value) -> Value:
    """Of a positive x, read from its bits. It is at most 0.087 too low."""
    return x.bitcast().to_float() * 2**-23 - 127 + x * 0


def apply_activation(x: Value, kind: str) -> Value:
    match kind:
        case "negate":
            return x * -1
        case "relu":
            return x.maximum(0)
        case "silu":
            return x * _compute_sigmoid(x)
        case "tanh":
            return _compute_sigmoid(x * 2) * 2 - 1
        case "gelu_tanh":
            return x * _compute_sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
        case "gelu":
            return _compute_gelu(x)
        case "gelu_fast":
            x = x.maximum(-_GELU_LIMIT)
            clamped = x.minimum(_GELU_LIMIT)
            return x * (clamped * evaluate_polynomial(clamped * clamped, _fit_normal_cdf()) + 0.5)
    raise ValueError(f"Unknown activation {kind!r}.")


def _compute_sigmoid(x: Value) -> Value:
    return (compute_exp2((x * -LOG2_E).minimum(100)) + 1).reciprocal()


def _compute_gelu(x: Value) -> Value:
    """With formula 7.1.26 of Abramowitz and Stegun for erfc, whose absolute error is under 1.5e-7."""
    magnitude = x.maximum(x * -1)
    t = (magnitude * (0.3275911 / math.sqrt(2)) + 1).reciprocal()
    series = evaluate_polynomial(t, (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))
    return x.maximum(0) - magnitude * 0.5 * series * compute_exp2(x * x * (-LOG2_E / 2))


def _fit_normal_cdf(degree: int = 6) -> list[float]:
    """P such that 0.5 + x * P(x * x) is the normal CDF within 2e-4, and 1 at `_GELU_LIMIT`."""
    x = _GELU_LIMIT * np.cos(np.linspace(0, np.pi / 2, 400, endpoint=False))
    expected = np.array([0.5, *(math.erf(value / math.sqrt(2)) / 2 for value in x[1:])])
    weights = np.r_[1e3, np.ones(len(x) - 1)]
    basis = x[:, None] ** (2 * np.arange(degree + 1) + 1)
    return list(np.linalg.lstsq(basis * weights[:, None], expected * weights)[0].tolist())
