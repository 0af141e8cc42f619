"""Scoring and ranking passages for a query."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from itertools import starmap, tee
from typing import Any, Self
lazy import asyncio

import numpy as np

from resift.cascade.inference import EarlyExitScorer
from resift.cascade.policy import Cascade
from resift.cascade.store import load_cascade, migrate_cached_cascades
from resift.errors import ResiftError
from resift.hits import Hit, warn_truncated
from resift.inputs.sequences import FloatArray
from resift.inputs.windows import Pair
from resift.models.options import DEFAULT_MODEL, EngineName, LongMode, ModelOptions, Precision, PromptName
from resift.ranking.request import RankingRequest, check_first_stage_used
from resift.ranking.settings import RankingSettings
from resift.ranking.tuned import TunedSettings, check_tuned_model, read_tuned_settings
from resift.scorer import PairScorer, PairScores


class Reranker:
    """A cross-encoder, ready to score. Threads may share one.

    A copy shares the loaded model. A pickle refers to the model's files, and loads them when it is unpickled.

    Args:
        model: A hub name or a directory. One that `resift.tune` wrote also supplies `settings`, and the
            defaults of the options below.
        revision: A hub branch, tag or commit.
        device: `auto` (a usable GPU, else the CPU), `cpu`, `cuda`, `cuda:N` or `mps`.
        precision: `auto` takes the lowest that passes a self-check on this machine.
        max_length: Tokens of query and passage together. By default the model's own, at most 512, or
            more where one long sequence is no slower than windows.
        long: A longer passage gets the `max` or the `mean` of its windows' logits, is truncated (`truncate`),
            or has its windows merged as the model `learned`. By default as it was trained, else `max`.
        threads: CPU threads. By default, all that the process may use.
        label: The class that means relevant, if the names of the model's labels do not say.
        engine: `native`, `openvino`, `torch` or `transformers`. `auto` selects by model and device.
        instruction: What counts as relevant, for a model whose prompt has a slot for that. A call's own
            `instruction` takes precedence.
        prompt: A built-in prompt, for a model that neither contains its prompt nor has the original's name.
    """

    tuned: TunedSettings | None = None
    settings = RankingSettings()
    """The defaults of `rerank`: those that `resift.tune` stored, if the model is tuned."""

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        device: str = "auto",
        precision: Precision = "auto",
        max_length: int | None = None,
        long: LongMode | None = None,
        threads: int | None = None,
        label: str | None = None,
        engine: EngineName = "auto",
        instruction: str | None = None,
        prompt: PromptName | None = None,
    ) -> None:
        name = os.fspath(model)
        self.options = ModelOptions(
            name,
            revision,
            str(device),
            precision,
            max_length,
            long,
            threads,
            label,
            engine,
            instruction,
            prompt,
        )
        self.tuned = read_tuned_settings(name)
        self.scorer = PairScorer.from_options(self._fill_options())
        self.info = self.scorer.info
        check_tuned_model(self.tuned, self.scorer.model.checkpoint, self.options)
        if self.tuned:
            self.settings = self.tuned.get_ranking(self.options)
        # Users may delete the cache at any time. A failure is reported by `resift cache`, before it clears.
        with suppress(OSError, ResiftError):
            migrate_cached_cascades()

    @classmethod
    def from_model(cls, model: str | os.PathLike[str] | ModelOptions | Reranker) -> Reranker:
        if isinstance(model, ModelOptions):
            return cls(**asdict(model))
        return model if isinstance(model, Reranker) else cls(model)

    def __repr__(self) -> str:
        return (
            f"Reranker({self.info.model!r}, device={self.info.device!r}, precision={self.info.precision!r})"
        )

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Every attribute is immutable or thread-safe, so a second engine would only cost memory."""
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        state["location"] = state.pop("scorer").model.checkpoint.location
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        location = state.pop("location")
        vars(self).update(state)
        scorer = PairScorer.from_options(
            replace(self._fill_options(), model=location, revision=self.info.revision)
        )
        if not scorer.info.is_same_model(self.info):
            raise ResiftError(
                f"{location} has changed since the Reranker was pickled. Create a new Reranker."
            )
        self.info = replace(scorer.info, model=self.info.model)
        self.scorer = replace(scorer, info=self.info)

    def rerank(
        self,
        query: str,
        passages: Iterable[Any],
        top_k: int | None = None,
        *,
        key: Callable[[Any], str] | None = None,
        first_stage_scores: Iterable[float] | None = None,
        depth: int | None = None,
        fuse_weight: float | None = None,
        min_score: float | None = None,
        cascade: bool | Cascade | None = None,
        progress: bool = False,
        instruction: str | None = None,
    ) -> list[Hit]:
        """The passages as hits, best first. Ties keep their order. `key` gives the text of each item.

        Only the top `depth` are scored: by `first_stage_scores`, where higher is better, or else in input
        order. The rest follow with a score of 0. `fuse_weight` blends the first stage into each logit.
        With `cascade`, passages that seem far from the top k stop at early layers. That is faster, and may
        miss a few of the true top k. `resift.calibrate` or `resift.tune` must have fitted it.
        An argument that is None takes its value from `settings`.
        """
        [hits] = self.rerank_many(
            [(query, passages, first_stage_scores)],
            top_k,
            key=key,
            depth=depth,
            fuse_weight=fuse_weight,
            min_score=min_score,
            cascade=cascade,
            progress=progress,
            instruction=instruction,
        )
        return hits

    async def arerank(
        self, query: str, passages: Iterable[Any], top_k: int | None = None, **options: Any
    ) -> list[Hit]:
        """`rerank` on a worker thread, so that the event loop keeps running. It takes the same keywords.

        Cancellation returns at once, but the thread finishes the call.
        """
        return await asyncio.to_thread(self.rerank, query, passages, top_k, **options)

    def rerank_many(
        self,
        queries: Iterable[tuple[str, Iterable[Any]] | tuple[str, Iterable[Any], Iterable[float] | None]],
        top_k: int | None = None,
        *,
        key: Callable[[Any], str] | None = None,
        depth: int | None = None,
        fuse_weight: float | None = None,
        min_score: float | None = None,
        cascade: bool | Cascade | None = None,
        progress: bool = False,
        instruction: str | None = None,
    ) -> Iterator[list[Hit]]:
        """`rerank` for each (query, passages) or (query, passages, first_stage_scores).

        It reads a little ahead, to batch across queries.
        """
        settings = self.settings.override(
            top_k=top_k,
            depth=depth,
            fuse_weight=fuse_weight,
            cascade=None if cascade is None else bool(cascade),
            min_score=min_score,
        )
        if cascade is None:  # A tuned cascade is fitted to the tuned instruction.
            cascade = settings.cascade and self.scorer.apply_instruction(instruction) is self.scorer

        def make_request(index: int, item: Any) -> tuple[str, RankingRequest]:
            query, texts, first_stage_scores = _parse_query(item, index, key)
            if first_stage_scores is not None and not self.tuned and fuse_weight is None:
                check_first_stage_used(settings, self.info.model)
            return query, RankingRequest(texts, settings, first_stage_scores)

        to_score, to_rank = tee(starmap(make_request, enumerate(queries)))
        query_texts = ((query, request.texts_to_score) for query, request in to_score)
        query_scores = self.score_queries(query_texts, settings.top_k, cascade, progress, instruction)
        return (
            _select_hits(request, scores) for (_, request), scores in zip(to_rank, query_scores, strict=True)
        )

    def logits(self, pairs: Iterable[Pair], *, instruction: str | None = None) -> FloatArray:
        """The logit of each (query, passage), in input order. It warns if any pair was truncated."""
        parsed_pairs = (_parse_pair(pair, index) for index, pair in enumerate(pairs))
        scores = PairScores.concatenate(self.scorer.apply_instruction(instruction).score_pairs(parsed_pairs))
        warn_truncated(int(scores.truncated.sum()), "pairs")
        return scores.logits

    @cached_property
    def cascade(self) -> Cascade:
        """The cascade that `resift.calibrate` stored. It raises `ResiftError` if none is fitted."""
        return load_cascade(self.info, self.scorer.model.checkpoint.location)

    def score_queries(
        self,
        queries: Iterable[tuple[str, list[str]]],
        top_k: int | None = None,
        cascade: bool | Cascade = False,
        progress: bool = False,
        instruction: str | None = None,
    ) -> Iterator[PairScores]:
        """The scores of all passages, in input order, without `settings`. Only the cascade uses `top_k`."""
        scorer = self.scorer.apply_instruction(instruction)
        if cascade:
            if top_k is None:
                raise ResiftError("The cascade finds only the top k. Set top_k= or --top-k.")
            fitted = cascade if isinstance(cascade, Cascade) else self._load_cascade(scorer)
            if early_exit := EarlyExitScorer.for_top_k(scorer, fitted, top_k):
                return (early_exit.score_query(query, texts, progress) for query, texts in queries)
        return scorer.score_queries(queries, progress)

    def _load_cascade(self, scorer: PairScorer) -> Cascade:
        """A cascade is fitted to one instruction."""
        if scorer is self.scorer:
            return self.cascade
        return load_cascade(scorer.info, scorer.model.checkpoint.location)

    def _fill_options(self) -> ModelOptions:
        return self.tuned.fill_options(self.options) if self.tuned else self.options


def _select_hits(request: RankingRequest, scores: PairScores) -> list[Hit]:
    hits = request.make_hits(scores)
    dropped_count = int(scores.truncated.sum()) - sum(hit.truncated for hit in hits)
    warn_truncated(dropped_count, "passages outside top_k or min_score")
    return hits


def _parse_query(item: Any, index: int, key: Callable[[Any], str] | None) -> tuple[str, list[str], Any]:
    """The query, the texts, and the first-stage scores or None."""
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise ResiftError(f"queries[{index}] must be a (query, passages) tuple, got {item!r:.60}.")
    query, passages, first_stage_scores = (*item, None)[:3]
    if not isinstance(query, str):
        raise ResiftError(f"The query must be a string, not {query!r:.60}.")
    # A dict or a data frame would be ranked by its keys or its column names.
    has_keys = isinstance(passages, Mapping) or hasattr(passages, "columns")
    if has_keys or isinstance(passages, str | bytes) or not isinstance(passages, Iterable):
        raise ResiftError(f"The passages must be a list, not one {type(passages).__name__}: {passages!r:.60}")
    texts = [key(passage) for passage in passages] if key else list(passages)
    for text_index, text in enumerate(texts):
        if not isinstance(text, str):
            raise ResiftError(
                f"passages[{text_index}] for the query {query[:60]!r} is {text!r:.60}, not a string. "
                "Give strings, or a key= that returns each item's text."
            )
    return query, texts, first_stage_scores


def _parse_pair(pair: Any, index: int) -> Pair:
    match pair.tolist() if isinstance(pair, np.ndarray) else pair:
        case (str() as query, str() as passage):
            return query, passage
    raise ResiftError(f"pairs[{index}] must be a (query, passage) tuple of strings, got {pair!r:.60}.")
