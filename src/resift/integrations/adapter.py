"""The logic that the adapters share."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from resift.errors import ResiftError
from resift.hits import Hit, warn_truncated
from resift.models.options import ModelOptions
from resift.reranker import Reranker

_RERANK_FIELDS = ("cascade", "instruction", "depth", "fuse_weight", "min_score")


def refresh_reranker(
    reranker: Reranker | None,
    model: str | os.PathLike[str],
    options: Mapping[str, Any] | None,
    instruction: str | None,
) -> Reranker:
    """Return `reranker` if it was loaded with `model` and `options`, and else load a new one.

    Frameworks change an adapter's fields without calling it, so each adapter calls this before it scores.
    `instruction` is only validated, so that a change of it does not load the model again.
    """
    kwargs = dict(options or {})
    kwargs["device"] = str(kwargs.get("device", ModelOptions.device))
    expected = ModelOptions(os.fspath(model), **kwargs)
    if not reranker or reranker.options != expected:
        reranker = Reranker.from_model(expected)
    reranker.scorer.apply_instruction(instruction)
    return reranker


def get_rerank_arguments(adapter: object) -> dict[str, Any]:
    """The fields of an adapter that are keywords of `Reranker.rerank`."""
    return {name: getattr(adapter, name) for name in _RERANK_FIELDS}


def uses_first_stage(reranker: Reranker, arguments: Mapping[str, Any]) -> bool:
    """Frameworks supply scores unasked, so an adapter reads them only if they can change the result."""
    settings = reranker.settings.override(
        depth=arguments["depth"], fuse_weight=arguments["fuse_weight"], cascade=arguments["cascade"]
    )
    return settings.uses_first_stage


def rerank_texts(
    reranker: Reranker,
    query: str,
    texts: Iterable[Any],
    scores: Sequence[Any],
    top_k: int | None,
    arguments: Mapping[str, Any],
) -> list[Hit]:
    """None and NaN are ranked as empty text. Truncation is logged, since no framework has a field for it.

    `scores` are the retriever's. If one is None, the list order is the first stage's.
    """
    has_scores = uses_first_stage(reranker, arguments) and all(score is not None for score in scores)
    if has_scores:
        _check_not_distances(scores)
    first_stage_scores = scores if has_scores else None
    hits = reranker.rerank(
        query, texts, top_k, key=_fill_missing_text, first_stage_scores=first_stage_scores, **arguments
    )
    warn_truncated(sum(hit.truncated for hit in hits))
    return hits


def _check_not_distances(scores: Sequence[Any]) -> None:
    """A retriever returns its best result first, but some vector stores give a distance as the score."""
    numbers = [float(score) for score in scores if isinstance(score, Real)]
    if len(set(numbers)) > 1 and numbers == sorted(numbers):
        raise ResiftError(
            f"The documents' scores rise from {numbers[0]:g} to {numbers[-1]:g}, as distances do, but a "
            "higher first-stage score must be better. Negate them, or sort the documents best first."
        )


def _fill_missing_text(value: Any) -> Any:
    """Any other value that is not a string is left for `Reranker` to reject."""
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else value
