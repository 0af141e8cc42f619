"""From arrays of scores to the ranked hits that users get."""

from collections.abc import Sequence
from dataclasses import dataclass

from resift.progress import log
from resift.scorer import PairScores


@dataclass(frozen=True, slots=True)
class Hit:
    index: int
    """The passage's position in the input."""
    score: float
    """The sigmoid of the logit, from 0 to 1."""
    logit: float
    """The model's logit or, under fusion, its blend with the first stage. Hits are sorted on it."""
    text: str
    span: tuple[int, int]
    """`text[start:end]` is the window that scored best."""
    truncated: bool
    """Whether the model did not read all of the passage, or all of the query."""
    scored: bool = True
    """False for a passage past the depth. The model did not read it, so its score is 0 and its span empty."""


def make_hits(
    texts: Sequence[str],
    text_indices: Sequence[int],
    scores: PairScores,
    top_k: int | None,
    min_score: float | None,
) -> list[Hit]:
    """Best first, where `scores[i]` belongs to `texts[text_indices[i]]`. Ties keep their order."""
    rows = scores.get_ranking()[:top_k]
    best = scores[rows]
    columns = rows, best.scores, best.logits, best.spans, best.truncated
    return [
        Hit(text_indices[row], score, logit, texts[text_indices[row]], (start, end), truncated)
        for row, score, logit, (start, end), truncated in zip(*(x.tolist() for x in columns), strict=True)
        if score >= (min_score or 0)
    ]


def warn_truncated(count: int, noun: str = "passages") -> None:
    """For results that have no `Hit.truncated` to show it."""
    if count:
        log.warning("For %d %s, the model did not read all of the passage or the query.", count, noun)
