"""A model on its engine: pairs of texts in, arrays of scores out."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice, tee

import numpy as np
from numpy.typing import NDArray

from resift.engines.base import Engine
from resift.engines.info import ModelInfo
from resift.engines.registry import load_engine
from resift.errors import ResiftError
from resift.inputs.batching import chunk_pairs, deduplicate_items
from resift.inputs.sequences import BoolArray, FloatArray, Indices, IntArray
from resift.inputs.windows import Pair, PairWindows
from resift.models.labels import get_label_names
from resift.models.loading import Model, load_model
from resift.models.options import ModelOptions, Precision, parse_instruction
from resift.progress import track_progress

type _TokenizedChunk = tuple[list[Pair], PairWindows, IntArray]
"""The distinct pairs, their windows, and each pair's index among them."""


@dataclass(frozen=True)
class PairScores:
    """Each array has a row per pair."""

    logits: FloatArray
    spans: IntArray
    """The range of characters of the window that scored best."""
    truncated: BoolArray
    is_scored: BoolArray
    """False for a pair that the cascade stopped early. Its logit and its span mean nothing."""

    @classmethod
    def make_unscored(cls, truncated: BoolArray) -> PairScores:
        count = len(truncated)
        logits = np.full(count, np.nan, np.float32)
        return cls(logits, np.zeros((count, 2), np.int32), truncated.copy(), np.zeros(count, np.bool_))

    @classmethod
    def concatenate(cls, parts: Iterable[PairScores]) -> PairScores:
        all_parts = (cls.make_unscored(np.zeros(0, np.bool_)), *parts)
        return cls(
            *map(np.concatenate, zip(*(vars(part).values() for part in all_parts), strict=True), strict=True)
        )

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, rows: Indices | slice) -> PairScores:
        return PairScores(*(column[rows] for column in vars(self).values()))

    def __setitem__(self, rows: Indices | slice, scores: PairScores) -> None:
        for column, values in zip(vars(self).values(), vars(scores).values(), strict=True):
            column[rows] = values

    @property
    def scores(self) -> NDArray[np.float64]:
        """The sigmoid of each logit, in float64."""
        return np.exp(-np.logaddexp(0, -self.logits.astype(np.float64)))

    def get_ranking(self) -> Indices:
        """The indices of the scored pairs, best first. Ties keep their order."""
        indices = np.flatnonzero(self.is_scored)
        return indices[np.argsort(-self.logits[indices], kind="stable")]


@dataclass(frozen=True)
class PairScorer:
    """The scoring that `Reranker`, the server and the pipeline share. Threads may share one."""

    options: ModelOptions
    engine: Engine
    info: ModelInfo
    original: PairScorer | None = None
    """The scorer whose engines this one shares, if `apply_instruction` made it."""

    @classmethod
    def from_options(cls, options: ModelOptions) -> PairScorer:
        model = load_model(options)
        # The self-check and the int8 calibration do not see `instruction`. So it gives equal scores whether
        # it is set here or per call.
        engine, selection = load_engine(model.apply_instruction(None), options)
        info = ModelInfo(
            model=options.model,
            revision=model.checkpoint.revision,
            fingerprint=model.checkpoint.fingerprint,
            family=model.checkpoint.config.get("model_type"),
            label=options.label or _get_inferred_label(model),
            max_length=model.max_length,
            long=model.long,
            engine=selection.engine,
            device=selection.device,
            precision=selection.config.precision,
            float_layers=selection.config.float_layers,
            error=selection.error,
            error_share=selection.error_share,
            reason=selection.reason,
            prompt=model.prompt.name if model.prompt else None,
            instruction=model.instruction,
        )
        return cls(options, engine, info)

    @cached_property
    def model(self) -> Model:
        return self.engine.model.apply_instruction(self.options.instruction)

    def apply_instruction(self, instruction: str | None) -> PairScorer:
        """A scorer with another instruction and the same engine. For None or a blank one, this scorer."""
        instruction = parse_instruction(instruction)
        if instruction in (None, self.info.instruction):
            return self
        options = replace(self.options, instruction=instruction)
        info = replace(self.info, instruction=instruction)
        scorer = PairScorer(options, self.engine, info, self.original or self)
        _ = scorer.model  # Raises if the model cannot take the instruction.
        return scorer

    @cached_property
    def native_engine(self) -> Engine:
        """`engine` if it is native, else a native engine loaded on first use. The cascade runs on it."""
        if self.info.engine == "native":
            return self.engine
        if self.original:
            return self.original.native_engine
        precision: Precision = "fp32" if self.info.precision == "fp32" else "auto"
        return load_engine(
            self.engine.model, replace(self.options, engine="native", device="cpu", precision=precision)
        )[0]

    def score_queries(
        self, queries: Iterable[tuple[str, list[str]]], progress: bool = False
    ) -> Iterator[PairScores]:
        """The scores of each query's passages. Pairs are batched across queries."""
        to_score, to_split = tee(queries)
        chunks = self.score_pairs((query, text) for query, texts in to_score for text in texts)
        remainder = PairScores.concatenate([])
        for _, texts in to_split:
            parts = [remainder]
            missing_count = len(texts) - len(remainder)
            chunk_count = -(-missing_count // self.engine.preferred_pair_count)
            source = track_progress(chunks, "Scoring", chunk_count) if progress else chunks
            while missing_count > 0:
                parts.append(next(source))
                missing_count -= len(parts[-1])
            scores = PairScores.concatenate(parts) if len(parts) > 1 else remainder
            remainder = scores[len(texts) :]
            yield scores[: len(texts)]

    def score_pairs(self, pairs: Iterable[Pair]) -> Iterator[PairScores]:
        """The scores of consecutive chunks. Other threads prepare the next chunks meanwhile."""
        chunks = chunk_pairs(pairs, self.engine.preferred_pair_count)
        if self.info.device != "cpu":  # A GPU scores a chunk sooner than one thread tokenizes it.
            return _map_ahead(lambda chunk: self._score_chunk(self._tokenize_chunk(chunk)), chunks, 2)
        # The calling thread runs the engine, so that Ctrl-C stops it.
        return (self._score_chunk(chunk) for chunk in _map_ahead(self._tokenize_chunk, chunks, 1))

    def score_windows(self, pairs: Sequence[Pair], windows: PairWindows) -> PairScores:
        """Score tokenized pairs in one engine call. `pairs` is used only for the error message."""
        window_logits, merged_logits = self.engine.compute_logits(windows.sequences, windows.window_counts)
        return self.pool_window_logits(pairs, windows, window_logits, merged_logits)

    def pool_window_logits(
        self,
        pairs: Sequence[Pair],
        windows: PairWindows,
        window_logits: FloatArray,
        merged_logits: FloatArray | None = None,
    ) -> PairScores:
        """From a logit per window to a result per pair. It raises if any logit is not finite."""
        logits = (
            windows.pool_logits(window_logits, self.model.long) if merged_logits is None else merged_logits
        )
        is_finite = np.isfinite(logits)
        is_finite[windows.pair_indices[~np.isfinite(window_logits)]] = False
        if not is_finite.all():
            query, passage = pairs[int(is_finite.argmin())]
            raise ResiftError(
                f"{self.info.model} gave no finite score in {self.info.precision} for the query "
                f"{query[:60]!r} and the passage {passage[:60]!r}. If fp32 fails too, the model is damaged."
            )
        spans = windows.spans[windows.find_best_windows(window_logits)]
        return PairScores(logits, spans, windows.truncated, is_finite)

    def _tokenize_chunk(self, chunk: list[Pair]) -> _TokenizedChunk:
        pairs, inverse = deduplicate_items(chunk)  # Copies of a pair then tie exactly.
        return pairs, self.model.tokenizer(pairs), inverse

    def _score_chunk(self, chunk: _TokenizedChunk) -> PairScores:
        pairs, windows, inverse = chunk
        return self.score_windows(pairs, windows)[inverse]


def _map_ahead[T, R](function: Callable[[T], R], items: Iterator[T], ahead_count: int) -> Iterator[R]:
    """`map`, with `ahead_count` more items in progress on other threads. A single item starts no thread."""
    first_items = list(islice(items, 2))
    if len(first_items) < 2:
        yield from (function(item) for item in first_items)
        return
    pending: deque[Callable[[], R]] = deque()
    executor = ThreadPoolExecutor(ahead_count + 1)
    try:
        for item in chain(first_items, items):
            try:
                pending.append(executor.submit(function, item).result)
            except RuntimeError:  # An executor refuses work once the main thread has ended.
                pending.append(partial(function, item))
            if len(pending) > ahead_count:
                yield pending.popleft()()
        yield from (get_result() for get_result in pending)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def _get_inferred_label(model: Model) -> str | None:
    """The name of the first of two labels, if that is the relevant one.

    0.1.0 scored the last label, under the key `label=None`. The name keeps those scores from being reused.
    """
    names = get_label_names(model.checkpoint, model.output_count)
    return names[0] if len(names) == 2 and model.label == 0 else None
