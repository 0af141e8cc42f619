"""Whether two runs differ by more than chance. The unit is the query."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

ALPHA = 0.05
_POWER = 0.8
_RESAMPLE_COUNT = 9999
_MAX_BATCH_ELEMENTS = 1_000_000


class Estimate(NamedTuple):
    """A mean, its 95% interval, its p-value against 0, and its minimum detectable effect."""

    mean: float
    low: float
    high: float
    p: float
    detectable: float


def compute_interval(differences: NDArray[np.float64], seed: int) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of the mean."""
    result = stats.bootstrap(
        (differences,),
        np.mean,
        method="percentile",
        confidence_level=1 - ALPHA,
        n_resamples=_RESAMPLE_COUNT,
        batch=_get_batch_size(differences),
        rng=np.random.default_rng(seed),
    )
    return float(result.confidence_interval.low), float(result.confidence_interval.high)


def compute_p_value(differences: NDArray[np.float64], seed: int) -> float:
    """The two-sided paired randomization test: how often random signs give a mean so far from 0."""
    nonzero = differences[differences != 0]
    if len(nonzero) < 2:
        return 1.0
    if 2 ** len(nonzero) <= _RESAMPLE_COUNT:
        return float(stats.permutation_test((nonzero,), np.mean, permutation_type="samples").pvalue)
    rng = np.random.default_rng(seed)
    # permutation_test would draw the same distribution, but 30 times slower on thousands of queries.
    result = stats.monte_carlo_test(
        nonzero,
        lambda size: nonzero * (2 * rng.integers(2, size=size, dtype=np.int8) - 1),
        lambda sample, axis: np.abs(sample.mean(axis)),
        alternative="greater",
        n_resamples=_RESAMPLE_COUNT,
        batch=_get_batch_size(nonzero),
    )
    return float(result.pvalue)


def compute_detectable_effect(differences: NDArray[np.float64]) -> float:
    """The minimum true difference that one test on this many queries detects with 80% power."""
    quantiles = stats.t.ppf([1 - ALPHA / 2, _POWER], df=len(differences) - 1)
    return float(quantiles.sum() * differences.std(ddof=1) / np.sqrt(len(differences)))


def estimate_across_seeds(values: NDArray[np.float64], seed: int = 0) -> Estimate:
    """The mean of [seeds, queries], for two queries or more, with the variance of both.

    Queries and seeds are crossed random effects. What seeds add to the t margin (see `compute_margin`) widens
    the bootstrap interval over queries, and `p` is the larger of that margin's and the randomization test's.
    With one seed, this is `compute_interval` and `compute_p_value`.
    """
    by_query = values.mean(axis=0)
    mean = float(values.mean())
    low, high = compute_interval(by_query, seed)
    p = compute_p_value(by_query, seed)
    if len(values) == 1 or not np.ptp(values.mean(axis=1)):
        return Estimate(mean, low, high, p, compute_detectable_effect(by_query))
    margin = compute_margin(values, ALPHA / 2)
    seed_margin = margin - _compute_t_margin(by_query, ALPHA / 2)
    if compute_margin(values, p / 2) > abs(mean):
        p = optimize.brentq(lambda level: compute_margin(values, level / 2) - abs(mean), p, 1) if mean else 1
    minimum_effect = margin + compute_margin(values, 1 - _POWER)
    return Estimate(
        mean, float(low - seed_margin), float(high + seed_margin), float(p), float(minimum_effect)
    )


def compute_margin(values: NDArray[np.float64], tail_probability: float) -> NDArray[np.float64]:
    """Banerjee's bound on the error of the mean of [..., seeds, queries]: the two t margins in quadrature.

    Under normality it is exceeded with at most the stated probability, for any ratio of the two variances.
    Satterthwaite's pooled degrees of freedom are not: when three seeds happen to agree, they both understate
    the variance and lose their weight in the degrees of freedom.
    """
    query_margin = _compute_t_margin(values.mean(axis=-2), tail_probability)
    seed_margin = _compute_t_margin(values.mean(axis=-1), tail_probability)
    return np.asarray(np.hypot(query_margin, seed_margin))


def _compute_t_margin(samples: NDArray[np.float64], tail_probability: float) -> NDArray[np.float64]:
    """The t quantile times the standard error of the mean, along the last axis."""
    count = samples.shape[-1]
    quantile = max(0.0, stats.t.isf(tail_probability, count - 1))
    return np.asarray(quantile * samples.std(axis=-1, ddof=1) / np.sqrt(count))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Holm's correction: the i-th smallest of m values times m - i, made monotone and capped at 1."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return [float(p) for p in adjusted.clip(max=1)[np.argsort(order)]]


def _get_batch_size(differences: NDArray[np.float64]) -> int:
    return max(1, _MAX_BATCH_ELEMENTS // len(differences))
