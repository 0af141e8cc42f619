"""Scoring many queries in chunks, with a journal that lets a killed job resume."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import length_hint
from pathlib import Path
from typing import NamedTuple

from resift.cascade.policy import Cascade
from resift.cluster.scorer import PoolScorer
from resift.data.query_store import QueryStore
from resift.data.trec import Run
from resift.engines.info import ModelInfo
from resift.hashing import stable_hash
from resift.pipeline.journal import TaskScores, append_entries, read_entries
from resift.progress import log, track_progress
from resift.reranker import Reranker

# Part of every journal key. Change it only to discard all saved scores: it is not the package's version.
_KEY_PREFIX = (1, "0.1.0")
# The logit difference that another batch composition can cause in fp32.
_ROUNDING_TOLERANCE = 1e-3
# Enough pairs to fill batches of similar length, and few enough that a kill loses only seconds of work.
_MIN_CHUNK_PAIRS = 512
# A GPU needs far larger chunks to stay busy, so they grow until one takes this long.
_TARGET_CHUNK_SECONDS = 1
_MAX_CHUNK_PAIRS = 32_768
# Workers wait for the last chunk of a job, so theirs may be smaller.
_MIN_WORKER_CHUNK_PAIRS = 128


@dataclass(frozen=True)
class ScoringTask:
    """A query, and the text of each candidate to score."""

    query_id: str
    query: str
    passages: dict[str, str]


class CascadeRequest(NamedTuple):
    """Requests logits only for the passages that may be in a task's top k."""

    top_k: int
    cascade: Cascade

    def to_dict(self) -> dict[str, object]:
        return {"top_k": self.top_k, **self.cascade.to_dict()}


def serialize_info(info: ModelInfo) -> dict[str, object]:
    """The model's settings for run records and journal keys. A new key would invalidate every journal."""
    return {
        "model": info.model,
        "revision": info.revision,
        "fingerprint": info.fingerprint,
        "family": info.family,
        "label": info.label,
        "max_length": info.max_length,
        "long": info.long,
        "engine": info.engine,
        "device": info.device,
        "precision": info.precision,
        "float_layers": info.float_layers,
        "error": info.error,
        "error_share": info.error_share,
        "reason": info.reason,
        **info.prompt_settings,
    }


def score_chunk(
    reranker: Reranker, tasks: Sequence[ScoringTask], cascade_request: CascadeRequest | None = None
) -> list[TaskScores]:
    start_time = time.perf_counter()
    queries = ((task.query, list(task.passages.values())) for task in tasks)
    query_scores = list(reranker.score_queries(queries, *cascade_request or ()))
    pair_seconds = (time.perf_counter() - start_time) / max(1, sum(len(task.passages) for task in tasks))
    results = []
    for task, scores in zip(tasks, query_scores, strict=True):
        ids = list(task.passages)
        # The ranking omits the passages that the cascade stopped.
        logits = {ids[index]: float(scores.logits[index]) for index in scores.get_ranking()}
        spans = {
            key: [start, end]
            for (key, text), (start, end) in zip(task.passages.items(), scores.spans.tolist(), strict=True)
            if key in logits and (text[:start] + text[end:]).strip()
        }
        results.append(TaskScores(logits, int(scores.truncated.sum()), pair_seconds * len(ids), spans))
    return results


def score_tasks(
    model: Reranker | PoolScorer,
    tasks: Iterable[ScoringTask],
    journal: Path | None = None,
    total: int | None = None,
    cascade_request: CascadeRequest | None = None,
    *,
    is_journal_shared: bool = False,
) -> Iterator[TaskScores]:
    """Score the tasks that the journal lacks, and add them to it chunk by chunk.

    All scoring is done before it returns. The iterator reads the results from disk, in the tasks' order.
    An entry is keyed by its texts, the model and its settings, so a changed input is scored again.
    `tasks` is consumed lazily. `total` is its length, if it has no `len`.
    With `is_journal_shared`, other calls add entries too, so one that is not used here is not stale.
    """
    scorer = model if isinstance(model, PoolScorer) else PoolScorer(model)
    # `reason` contains a timing, which changes whenever the precision check is repeated.
    settings_key = stable_hash(*_KEY_PREFIX, serialize_info(scorer.info) | {"reason": None})
    if cascade_request:
        settings_key = stable_hash(settings_key, cascade_request.to_dict())
    entries = read_entries(journal) if journal and journal.exists() else {}
    if entries and not is_journal_shared:
        log.info("Resuming: the scores of %d queries are saved.", len(entries))
    keys: list[str] = []

    def iterate_unscored() -> Iterator[tuple[str, ScoringTask]]:
        submitted_keys = set()
        are_old_entries_valid = None
        for task in tasks:
            keys.append(key := stable_hash(settings_key, task.query, task.passages))
            entry = entries.get(key)
            if entry and entry.needs_check and task.passages:
                if are_old_entries_valid is None:
                    are_old_entries_valid = _is_reproducible(scorer, task, entry.scores, cascade_request)
                entry = entry if are_old_entries_valid else None
            if not entry and key not in submitted_keys:
                submitted_keys.add(key)
                yield key, task

    saved_count = 0 if is_journal_shared else len(entries)
    remaining_count = max((total or length_hint(tasks)) - saved_count, 0) or None
    results = _score_in_chunks(scorer, iterate_unscored(), journal, cascade_request)
    scored = QueryStore(track_progress(results, "Re-ranking", remaining_count))
    if reused_keys := [key for key in keys if key not in scored]:
        log.info("%d of %d queries were already scored.", len(reused_keys), len(keys))
    if not is_journal_shared and (stale_count := len(entries.keys() - reused_keys)):
        log.info(
            "The inputs or the model changed, so the saved scores of %d queries were not used.", stale_count
        )
    return (scored[key] if key in scored else entries[key].scores for key in keys)


def _is_reproducible(
    scorer: PoolScorer, task: ScoringTask, saved: TaskScores, cascade_request: CascadeRequest | None
) -> bool:
    """Whether scoring the task again gives the saved logits, within the error of the precision."""
    [scores] = scorer.pool.run_task(partial(_score_on_worker, scorer, [task], cascade_request))
    tolerance = _ROUNDING_TOLERANCE + 4 * scorer.info.error
    return scores.logits.keys() == saved.logits.keys() and all(
        abs(logit - saved.logits[passage_id]) <= tolerance for passage_id, logit in scores.logits.items()
    )


def group_logits_by_query(tasks: Sequence[ScoringTask], results: Iterable[TaskScores]) -> Run:
    return {task.query_id: scores.logits for task, scores in zip(tasks, results, strict=True)}


def _score_in_chunks(
    scorer: PoolScorer,
    tasks: Iterator[tuple[str, ScoringTask]],
    journal: Path | None,
    cascade_request: CascadeRequest | None,
) -> Iterator[tuple[str, TaskScores]]:
    min_chunk_size = _MIN_WORKER_CHUNK_PAIRS if scorer.pool.has_executor else _MIN_CHUNK_PAIRS
    chunk_size = min_chunk_size

    def iterate_calls() -> Iterator[tuple[dict[str, ScoringTask], Callable[[], list[TaskScores]]]]:
        while chunk := _take_chunk(tasks, chunk_size):
            yield chunk, partial(_score_on_worker, scorer, list(chunk.values()), cascade_request)

    # With a second chunk queued, a worker does not wait for the driver.
    with scorer.pool.run_tasks(iterate_calls(), tasks_per_worker=2) as completed:
        for chunk, get_results in completed:
            results = get_results()
            entries = list(zip(chunk, results, strict=True))
            if journal:
                append_entries(journal, entries)
            yield from entries
            pair_count = sum(len(task.passages) for task in chunk.values())
            is_fast = sum(scores.seconds for scores in results) < _TARGET_CHUNK_SECONDS
            chunk_size = max(
                min_chunk_size, min(pair_count * 2 if is_fast else pair_count // 2, _MAX_CHUNK_PAIRS)
            )


def _take_chunk(tasks: Iterator[tuple[str, ScoringTask]], pair_count: int) -> dict[str, ScoringTask]:
    chunk = {}
    for key, task in tasks:
        chunk[key] = task
        if (pair_count := pair_count - len(task.passages)) <= 0:
            break
    return chunk


def _score_on_worker(
    scorer: PoolScorer, tasks: list[ScoringTask], cascade_request: CascadeRequest | None
) -> list[TaskScores]:
    return score_chunk(scorer.load_reranker(), tasks, cascade_request)
