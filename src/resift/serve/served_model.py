"""A model with its name, its defaults and its queue."""

import reprlib
import time
from collections.abc import Mapping, Sequence

from starlette.exceptions import HTTPException

from resift.cascade.inference import EarlyExitScorer
from resift.inputs.windows import PairWindows
from resift.reranker import Reranker
from resift.serve.job import Segment
from resift.serve.job_queue import JobQueue
from resift.serve.options import ServerOptions

_WARMUP_PAIRS = [("a", "a " * length) for length in (16, 32, 64, 128, 256)] * 2


class ServedModel:
    def __init__(self, name: str, ranker: Reranker, options: ServerOptions) -> None:
        self.name = name
        self.scorer = ranker.scorer
        self.settings = ranker.settings.override(
            depth=options.depth,
            fuse_weight=options.fuse_weight,
            cascade=options.cascade,
            min_score=options.min_score,
        )
        """The defaults of a request."""
        self.accepts_first_stage = bool(ranker.tuned) or options.fuse_weight is not None
        self.cascade = ranker.cascade if self.settings.cascade else None
        self.queue = JobQueue(options)
        self.virtual_seconds = 0.0
        """The scoring time that the model has had, for fair queueing."""

    def warm_up(self) -> None:
        """The first calls compile and allocate. The last gives the initial throughput."""
        tokenizer = self.scorer.model.tokenizer
        if early_exit := self.get_early_exit(1):
            # No pair exits early unless there are more than the rule's top k.
            pairs = _WARMUP_PAIRS[:1] * (early_exit.rule.top_k + 1)
            early_exit.score_windows(pairs, tokenizer(pairs))
        windows = tokenizer(_WARMUP_PAIRS)
        self.scorer.score_windows(_WARMUP_PAIRS, windows)
        start = time.perf_counter()
        self.scorer.score_windows(_WARMUP_PAIRS, windows)
        self.queue.record_throughput(len(windows.sequences.input_ids), time.perf_counter() - start)

    def get_early_exit(self, top_k: int | None) -> EarlyExitScorer | None:
        return EarlyExitScorer.for_top_k(self.scorer, self.cascade, top_k) if self.cascade and top_k else None

    def score_segments(self, batch: Sequence[Segment]) -> None:
        """Fill in each job's `scores`. Segments without a cascade share one call of the engine."""
        for segment in batch:
            if early_exit := segment.job.early_exit:
                segment.job.scores[segment.indices] = early_exit.score_windows(segment.pairs, segment.windows)
        if segments := [segment for segment in batch if not segment.job.early_exit]:
            pairs = [pair for segment in segments for pair in segment.pairs]
            windows = PairWindows.concatenate([segment.windows for segment in segments])
            scores = self.scorer.score_windows(pairs, windows)
            for job, indices, _ in segments:
                job.scores[indices] = scores[: len(indices)]
                scores = scores[len(indices) :]


def find_model(models: Mapping[str, ServedModel], name: object) -> ServedModel:
    """The first model is the default. If it is the only one, it serves every name."""
    if len(models) == 1 or not name:
        return next(iter(models.values()))
    if not (isinstance(name, str) and name in models):
        raise HTTPException(
            404, f"model={reprlib.repr(name)} is not served. Use any of: {', '.join(models)}."
        )
    return models[name]
