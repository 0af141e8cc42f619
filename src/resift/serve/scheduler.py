"""Running the batches of all models, one at a time and with equal time for each busy model.

Only the event loop changes the scheduler's state. One worker thread tokenizes, and another scores.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from starlette.exceptions import HTTPException

from resift.errors import ResiftError
from resift.inputs.batching import chunk_pairs, deduplicate_items
from resift.inputs.windows import Pair, PairWindows
from resift.progress import log
from resift.scorer import PairScorer, PairScores
from resift.serve.errors import make_limit_error
from resift.serve.job import Job, Segment
from resift.serve.metrics import Metrics
from resift.serve.options import ServerOptions
from resift.serve.served_model import ServedModel
from resift.serve.tokenization import InputLimits, RequestTokenizer, estimate_token_count

_TOKENIZER_CHUNK_PAIRS = 128
_ESTIMATE_TOLERANCE = 1.25
"""A job with more tokens than this multiple of its estimate, as in Chinese, must be admitted again."""


class ScoringResult(NamedTuple):
    model_name: str
    scores: PairScores
    token_count: int

    @property
    def truncated_count(self) -> int:
        return int(self.scores.truncated.sum())


class Scheduler:
    """The constructor warms up the models. `score_pairs` returns only while `run_batches` is running."""

    def __init__(self, models: Iterable[ServedModel], options: ServerOptions, metrics: Metrics) -> None:
        self._models = list(models)
        self._max_tokens = options.max_tokens
        self._metrics = metrics
        self._tokenizer_executor = ThreadPoolExecutor(1)
        self._scoring_executor = ThreadPoolExecutor(1)
        self._has_jobs = asyncio.Event()
        self._running_seconds = 0.0
        """The estimated duration of the running batch."""
        self._virtual_seconds = 0.0
        """The virtual time at which the latest batch started. An idle model gains no credit before it."""
        metrics.queue_requests.set_function(lambda: len(self._list_jobs()))
        metrics.queue_tokens.set_function(lambda: sum(job.pending_token_count for job in self._list_jobs()))
        for model in self._models:
            self._scoring_executor.submit(model.warm_up).result()

    async def score_pairs(
        self,
        model: ServedModel,
        pairs: Sequence[Pair],
        limits: InputLimits,
        instruction: str | None = None,
        cascade_top_k: int | None = None,
    ) -> ScoringResult:
        """Cancellation drops the pairs that no batch has taken yet."""
        if not pairs:
            return ScoringResult(model.name, PairScores.concatenate([]), 0)
        distinct_pairs, inverse = deduplicate_items(pairs)
        estimated_token_count = estimate_token_count(model.scorer, distinct_pairs, limits, instruction)
        job = Job(distinct_pairs, estimated_token_count)
        model.queue.jobs.append(job)
        try:
            self._check_admission(model, job)
            scorer = model.scorer
            if instruction is not None:
                scorer = await self._run_on_tokenizer(partial(scorer.apply_instruction, instruction))
            windows = await self._tokenize_pairs(scorer, distinct_pairs, limits)
            # The cascade is fitted to the server's own instruction.
            job.set_windows(windows, model.get_early_exit(cascade_top_k) if scorer is model.scorer else None)
            if job.pending_token_count > _ESTIMATE_TOLERANCE * estimated_token_count:
                self._check_admission(model, job)
            self._has_jobs.set()
            await job.completion
        finally:
            model.queue.jobs.remove(job)
        return ScoringResult(model.name, job.scores[inverse], len(windows.sequences.input_ids))

    async def run_batches(self) -> None:
        """Score batches until cancelled. It never waits for a batch to fill."""
        while await self._has_jobs.wait():
            self._has_jobs.clear()
            while model := self._select_model():
                await self._run_next_batch(model)

    def _list_jobs(self) -> list[Job]:
        return [job for model in self._models for job in model.queue.jobs]

    def _check_admission(self, model: ServedModel, job: Job) -> None:
        model.queue.check_admission(job, self._running_seconds, self._count_busy_models())

    def _count_busy_models(self) -> int:
        return sum(any(job.is_pending for job in model.queue.jobs) for model in self._models)

    def _select_model(self) -> ServedModel | None:
        """Start-time fair queueing: the model with the least scoring time, of those that have work."""
        ready_models = [model for model in self._models if any(job.is_ready for job in model.queue.jobs)]
        return min(ready_models, key=lambda model: model.virtual_seconds, default=None)

    async def _run_next_batch(self, model: ServedModel) -> None:
        start = time.perf_counter()
        if not (batch := model.queue.take_batch(self._count_busy_models())):
            return
        token_counts = Counter[Job]()
        for segment in batch:
            token_counts[segment.job] += segment.token_count
        token_count = token_counts.total()
        self._virtual_seconds = max(self._virtual_seconds, model.virtual_seconds)
        self._running_seconds = token_count / model.queue.tokens_per_second
        await self._score_batch(model, batch)
        seconds = time.perf_counter() - start
        self._running_seconds = 0.0
        model.virtual_seconds = self._virtual_seconds + seconds
        model.queue.record_throughput(token_count, seconds)
        for job in model.queue.jobs:
            job.batch_fraction = token_counts[job] / token_count
        for job in self._list_jobs():
            # The work of a job that is being scored includes the turns of the other models.
            elapsed_seconds = min(seconds, start + seconds - job.admission_time)
            job.delay_seconds += elapsed_seconds * (1 - job.batch_fraction)
        self._metrics.batch_tokens.observe(token_count)
        self._metrics.busy_seconds.inc(seconds)
        self._metrics.model_busy_seconds.labels(model.name).inc(seconds)

    async def _score_batch(self, model: ServedModel, batch: list[Segment]) -> None:
        jobs = list(dict.fromkeys(segment.job for segment in batch))
        try:
            await asyncio.wrap_future(self._scoring_executor.submit(model.score_segments, batch))
        except Exception as error:
            if len(jobs) == 1:
                _fail_job(jobs[0], error)
            else:
                # Retry each job alone, so that no client gets another's error or text.
                for job in jobs:
                    await self._score_batch(model, [segment for segment in batch if segment.job is job])
        else:
            self._metrics.pairs.inc(sum(len(segment.indices) for segment in batch))
            for job in jobs:
                if not job.pending_token_count and not job.completion.done():
                    job.completion.set_result(None)

    async def _run_on_tokenizer[T](self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._tokenizer_executor.submit(function))

    async def _tokenize_pairs(
        self, scorer: PairScorer, pairs: list[Pair], limits: InputLimits
    ) -> PairWindows:
        """In chunks, so that requests interleave and one that exceeds `max_tokens` stops early."""
        tokenizer = RequestTokenizer(scorer.model.tokenizer, limits)
        parts = []
        token_count = 0
        for chunk in chunk_pairs(pairs, _TOKENIZER_CHUNK_PAIRS):
            parts.append(await self._run_on_tokenizer(partial(tokenizer, chunk)))
            token_count += len(parts[-1].sequences.input_ids)
            if token_count > self._max_tokens:
                raise make_limit_error(
                    f"The request exceeds the limit of {self._max_tokens:,} tokens", "--max-tokens"
                )
        return PairWindows.concatenate(parts)


def _fail_job(job: Job, error: Exception) -> None:
    if isinstance(error, ResiftError):  # Its message quotes the pair, which must not be logged.
        log.error("The model could not score a request. The response has the cause.")
        message = str(error)
    else:
        log.error("Scoring failed.", exc_info=error)
        message = f"Scoring failed with {type(error).__name__}. The server's log has the cause."
    if not job.completion.done():
        job.completion.set_exception(HTTPException(500, message))
