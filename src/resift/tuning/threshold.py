"""Selecting the minimum score, and measuring precision and recall under it."""

from dataclasses import dataclass, replace
from decimal import ROUND_FLOOR, Context

from scipy import stats

from resift.data.trec import Qrels, Run
from resift.pipeline.reorder import select_hits
from resift.ranking.settings import RankingSettings

_CONFIDENCE = 0.9
_MIN_PRECISION_RATIO = 1.1
"""A threshold that raises precision by a smaller factor is not worth the relevant hits that it removes."""
_ROUNDING = Context(prec=4, rounding=ROUND_FLOOR)


@dataclass(frozen=True)
class ThresholdMeasures:
    """Pooled over all returned passages. An unjudged one is not relevant. The fields are JSON keys."""

    min_score: float | None
    passages_per_query: float
    precision: float
    recall: float
    """Of all judged relevant passages, including those that the first stage missed."""
    empty_queries: int


class JudgedHits:
    """The score and the relevance of each hit that `Reranker.rerank` returns, before any threshold."""

    def __init__(
        self, first_stage: Run, logits: Run, qrels: Qrels, relevance_level: int, settings: RankingSettings
    ) -> None:
        settings = replace(settings, min_score=None)
        self._query_hits = [
            [
                (hit.score, grades.get(hit.text, 0) >= relevance_level)
                for hit in select_hits(first_stage.get(query_id, {}), logits.get(query_id, {}), settings)
            ]
            for query_id, grades in qrels.items()
        ]
        self._relevant_count = sum(
            grade >= relevance_level for grades in qrels.values() for grade in grades.values()
        )

    def measure_threshold(self, min_score: float | None) -> ThresholdMeasures:
        kept = [
            [is_relevant for score, is_relevant in hits if score >= (min_score or 0)]
            for hits in self._query_hits
        ]
        kept_count = sum(map(len, kept))
        relevant_count = sum(map(sum, kept))
        return ThresholdMeasures(
            min_score,
            passages_per_query=kept_count / len(kept),
            precision=relevant_count / max(kept_count, 1),
            recall=relevant_count / max(self._relevant_count, 1),
            empty_queries=kept.count([]),
        )

    def select_threshold(self, min_recall: float) -> float | None:
        """The highest score that keeps `min_recall` of new queries' relevant hits, with 90% confidence.

        It is a distribution-free tolerance bound: the number of relevant hits below the true quantile is
        binomial. Missing judgments do not affect it. None if there are too few relevant hits, or if
        precision would hardly rise.
        """
        scores = sorted(score for hits in self._query_hits for score, is_relevant in hits if is_relevant)
        rank = int(stats.binom.ppf(1 - _CONFIDENCE, len(scores), 1 - min_recall))
        if rank < 1:
            return None
        min_score = float(_ROUNDING.create_decimal_from_float(scores[rank - 1]))
        required_precision = _MIN_PRECISION_RATIO * self.measure_threshold(None).precision
        return min_score if self.measure_threshold(min_score).precision >= required_precision else None
