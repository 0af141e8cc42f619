"""Selecting among measured settings: the cheapest whose loss against the best is within noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from scipy import stats

from resift.cascade.policy import Cascade
from resift.data.trec import Run
from resift.pipeline.tuning import DEPTH_TOLERANCE
from resift.ranking.settings import RankingSettings

_RERANKING_CONFIDENCE = 0.95
_ROUNDING_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class Trial:
    """One model and its settings, measured on the tuning queries."""

    model_index: int
    """Into the models that were given."""
    settings: RankingSettings
    values: Sequence[float] = field(repr=False)
    """The measure for each tuning query."""
    p95_ms: float
    fits_budget: bool
    logits: Run = field(default_factory=dict, repr=False)
    cascade: Cascade | None = field(default=None, repr=False)

    @property
    def quality(self) -> float:
        return fmean(self.values)


def is_within_noise(values: Sequence[float], best_values: Sequence[float], error_count: float = 1) -> bool:
    """Whether the mean loss is at most `error_count` paired standard errors, or `DEPTH_TOLERANCE`."""
    losses = np.subtract(best_values, values)
    if len(losses) < 2:
        return True
    margin = max(DEPTH_TOLERANCE, error_count * losses.std(ddof=1) / np.sqrt(len(losses)))
    return bool(losses.mean() <= margin + _ROUNDING_TOLERANCE)


def find_best_trial(trials: Sequence[Trial]) -> Trial:
    return max(trials, key=lambda trial: (trial.quality, -trial.p95_ms))


def is_significant_gain(values: Sequence[float], baseline_values: Sequence[float]) -> bool:
    """A one-sided paired t-test, with a gain above `DEPTH_TOLERANCE`."""
    critical_value = stats.t.ppf(_RERANKING_CONFIDENCE, max(len(values) - 1, 1))
    return not is_within_noise(baseline_values, values, critical_value)


def select_weight(values: Mapping[float, Sequence[float]], first_stage_values: Sequence[float]) -> float:
    """Among the weights that beat the first stage, or else all: the best, or 0 if that is within noise."""
    weights = [weight for weight in values if is_significant_gain(values[weight], first_stage_values)]
    weights = weights or list(values)
    best_weight = max(weights, key=lambda weight: fmean(values[weight]))
    return 0.0 if 0.0 in weights and is_within_noise(values[0.0], values[best_weight]) else best_weight


def list_eligible_trials(trials: Sequence[Trial]) -> list[Trial]:
    """Those that beat the trial at depth 0 significantly, or else that trial. Without one, all of them."""
    baseline = next((trial for trial in trials if trial.settings.depth == 0), None)
    if not baseline:
        return list(trials)
    return [trial for trial in trials if is_significant_gain(trial.values, baseline.values)] or [baseline]


def select_trial(trials: Sequence[Trial]) -> Trial:
    """The fastest eligible trial within one standard error of the best eligible one."""
    eligible_trials = list_eligible_trials(trials)
    best = find_best_trial(eligible_trials)
    close_trials = [trial for trial in eligible_trials if is_within_noise(trial.values, best.values)]
    return min(close_trials, key=lambda trial: (trial.p95_ms, trial.settings.depth or 0))
