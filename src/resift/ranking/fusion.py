"""Fusion of one query's logits with its first-stage scores. `Reranker`, the server and `run` share it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from resift.inputs.sequences import FloatArray


def fuse_scores(logits: ArrayLike, first_stage_scores: Sequence[float], weight: float) -> NDArray[np.float64]:
    """(1 - w) z(logit) + w z(first-stage score), where z standardizes the query's values."""
    return (1 - weight) * _standardize_scores(logits) + weight * _standardize_scores(first_stage_scores)


def fuse_logits(logits: ArrayLike, first_stage_scores: Sequence[float], weight: float) -> FloatArray:
    """`fuse_scores`, mapped back to the mean and the scale of `logits`. The order is the same.

    Standardized scores have mean 0 even if no passage is relevant, so no threshold could apply to them.
    """
    values = np.asarray(logits, np.float64)
    if weight and values.size:
        values = values.mean() + values.std() * fuse_scores(values, first_stage_scores, weight)
    return values.astype(np.float32)


def make_rank_scores(count: int) -> list[float]:
    """First-stage scores for `count` passages in first-stage order, of which only that order is used."""
    return [-float(rank) for rank in range(1, count + 1)]


def _standardize_scores(scores: ArrayLike) -> NDArray[np.float64]:
    values = np.asarray(scores, np.float64)
    # Scaling by a power of 2 is exact, and keeps the variance of any finite scores from overflowing.
    values = np.ldexp(values, -np.frexp(np.abs(values).max())[1])
    standardized: NDArray[np.float64] = (
        (values - values.mean()) / values.std() if np.ptp(values) else np.zeros_like(values)
    )
    return standardized
