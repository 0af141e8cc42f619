"""One query's passages under `RankingSettings`: which of them the model scores, and the resulting hits."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from resift.errors import ResiftError
from resift.hits import Hit, make_hits
from resift.ranking.fusion import fuse_logits, make_rank_scores
from resift.ranking.settings import RankingSettings
from resift.scorer import PairScores

_UNSCORED_LOGIT = -1000.0
"""Its sigmoid is exactly 0 in float64. It is finite, for JSON, and so that unscored hits can be ordered."""


class RankingRequest:
    """The first-stage order is that of `first_stage_scores`, highest first, or else the input order."""

    def __init__(
        self, texts: list[str], settings: RankingSettings, first_stage_scores: Iterable[float] | None = None
    ) -> None:
        if first_stage_scores is not None:
            scores = _parse_first_stage_scores(first_stage_scores, len(texts))
        elif settings.fuse_weight and settings.fuse_by == "scores" and settings.depth != 0 and texts:
            raise ResiftError(
                f"fuse_weight={settings.fuse_weight} needs first_stage_scores, one for each passage. "
                "Pass them, or rank by the model alone with fuse_weight=0 or --fuse-weight 0."
            )
        else:
            scores = make_rank_scores(len(texts))
        order = sorted(range(len(texts)), key=scores.__getitem__, reverse=True)
        self.settings = settings
        self._texts = texts
        self._scored_indices = order[: settings.depth]
        self._unscored_indices = order[len(self._scored_indices) :]
        self._first_stage_scores = (
            [scores[index] for index in self._scored_indices]
            if settings.fuse_by == "scores"
            else make_rank_scores(len(self._scored_indices))
        )
        self.texts_to_score = [texts[index] for index in self._scored_indices]

    def make_hits(self, scores: PairScores) -> list[Hit]:
        """Best first, from the scores of `texts_to_score`. Ties keep their first-stage order."""
        settings = self.settings
        if settings.fuse_weight:
            logits = fuse_logits(scores.logits, self._first_stage_scores, settings.fuse_weight)
            scores = replace(scores, logits=logits)
        hits = make_hits(self._texts, self._scored_indices, scores, settings.top_k, settings.min_score)
        if settings.min_score:
            return hits
        unscored_count = None if settings.top_k is None else settings.top_k - len(hits)
        return hits + [
            Hit(index, 0.0, _UNSCORED_LOGIT - offset, self._texts[index], (0, 0), False, scored=False)
            for offset, index in enumerate(self._unscored_indices[:unscored_count])
        ]


def check_first_stage_used(settings: RankingSettings, model: str) -> None:
    """For first-stage scores that come with neither a tuned model nor an explicit `fuse_weight`."""
    if not settings.uses_first_stage:
        raise ResiftError(
            f"first_stage_scores would be ignored, because {model} is not tuned. "
            "Set fuse_weight from 0 to 1, or use a directory that `resift tune` wrote."
        )


def _parse_first_stage_scores(scores: Any, passage_count: int) -> list[float]:
    if isinstance(scores, str | bytes | Mapping) or not isinstance(scores, Iterable):
        raise ResiftError(f"first_stage_scores must be a list of numbers, got {scores!r:.60}.")
    values = list(scores)
    if len(values) != passage_count:
        raise ResiftError(
            f"first_stage_scores has {len(values)} values for {passage_count} passages. "
            "Pass one for each passage, in the same order."
        )
    for index, value in enumerate(values):
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise ResiftError(f"first_stage_scores[{index}] is {value!r:.60}, but must be a finite number.")
    return list(map(float, values))
