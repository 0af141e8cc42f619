"""Measuring the latency of one query at a time, and deciding whether it fits a budget."""

from collections.abc import Sequence
from itertools import cycle, islice
from time import perf_counter
from typing import NamedTuple

import numpy as np

from resift.cascade.policy import Cascade
from resift.pipeline.scoring import ScoringTask
from resift.progress import track_progress
from resift.ranking.request import RankingRequest
from resift.ranking.settings import RankingSettings
from resift.reranker import Reranker

SCREENING_SAMPLE_COUNT = 20
VERIFICATION_SAMPLE_COUNT = 100
MARGIN = 1.1
"""The factor by which the machine may be slower when the latency is measured again."""
_BOUND_QUANTILE = 0.98
"""Of 100 samples, the 99th smallest. It exceeds the true p95 with 96% probability, for any distribution."""


class Latency(NamedTuple):
    """In milliseconds. `required_budget` is the smallest budget that the setting fits."""

    p95: float
    required_budget: float

    def fits_budget(self, budget_ms: float | None) -> bool:
        return budget_ms is None or self.required_budget <= budget_ms


def time_query(
    reranker: Reranker, task: ScoringTask, settings: RankingSettings, cascade: Cascade | None
) -> float:
    """The milliseconds that the steps of `Reranker.rerank` take, without its truncation warning."""
    texts = list(task.passages.values())
    start_time = perf_counter()
    request = RankingRequest(texts, settings)
    [scores] = reranker.score_queries(
        [(task.query, request.texts_to_score)], settings.top_k, cascade or False
    )
    request.make_hits(scores)
    return 1000 * (perf_counter() - start_time)


class LatencyMeter:
    """Times one model on `tasks`, which are repeated if there are too few."""

    def __init__(self, reranker: Reranker, tasks: Sequence[ScoringTask]) -> None:
        self._reranker = reranker
        self._tasks = tasks

    def screen_setting(self, settings: RankingSettings, cascade: Cascade | None = None) -> Latency:
        """A quick estimate. It ignores the slowest sample, so that one stall rules out no setting."""
        samples = self._collect_samples(settings, cascade, SCREENING_SAMPLE_COUNT)
        p95 = float(np.quantile(samples, 0.95, method="lower"))
        return Latency(p95, p95 * MARGIN)

    def verify_setting(self, settings: RankingSettings, cascade: Cascade | None = None) -> Latency:
        """New samples, with an upper confidence bound on the p95."""
        samples = self._collect_samples(settings, cascade, VERIFICATION_SAMPLE_COUNT)
        p95, bound = np.quantile(samples, [0.95, _BOUND_QUANTILE], method="higher").tolist()
        return Latency(p95, bound * MARGIN)

    def _collect_samples(self, settings: RankingSettings, cascade: Cascade | None, count: int) -> list[float]:
        # Fusion costs microseconds, and would need first-stage scores.
        settings = settings.override(fuse_weight=0)
        time_query(self._reranker, self._tasks[-1], settings, cascade)  # The first call allocates.
        tasks = track_progress(islice(cycle(self._tasks), count), "Timing", count)
        return [time_query(self._reranker, task, settings, cascade) for task in tasks]
