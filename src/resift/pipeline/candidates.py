"""The candidates to re-rank: a collection's own, or else BM25's."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from resift.data.collection import Collection
from resift.data.query_store import QueryStore
from resift.data.trec import Run, RunView, rank_passages
from resift.errors import ResiftError
from resift.hashing import stable_hash
from resift.pipeline import reorder
from resift.pipeline.passage_store import PassageStore
from resift.pipeline.retrieval import search_queries
from resift.pipeline.scoring import ScoringTask
from resift.progress import log, track_progress

# BM25 fetches this many even for a smaller depth, so that R@100 and AP mean the same at every depth.
_MIN_CANDIDATES = 100
# Far below the float32 resolution of a BM25 score, and far above that of the float64 that holds it.
_TIE_STEP = 1e-12


class ScoringTasks:
    """Each query with the texts of its top `depth`, which are stored on disk until the task is iterated."""

    def __init__(self, collection: Collection, first_stage: RunView, depth: int) -> None:
        self._passage_ids = QueryStore(
            (query_id, rank_passages(hits)[:depth]) for query_id, hits in first_stage.items()
        )
        self._queries = collection.queries
        self._passages = PassageStore(collection, chain.from_iterable(self._passage_ids.values()))

    def __len__(self) -> int:
        return len(self._passage_ids)

    def __iter__(self) -> Iterator[ScoringTask]:
        for query_id, ids in self._passage_ids.items():
            texts = {key: self._passages.read_text(key) for key in ids}
            yield ScoringTask(query_id, self._queries[query_id], texts)


def has_unordered_candidates(collection: Collection) -> bool:
    """Whether some query has several candidates, and the candidates of every such query all tie."""
    ties = (len(set(hits.values())) == 1 for hits in (collection.candidates or {}).values() if len(hits) > 1)
    return next(ties, False) and all(ties)


def order_candidates(collection: Collection) -> Collection:
    """Order candidates that have no rank or score by BM25. Any other collection is returned unchanged.

    Passages that share no term with the query come last, in the order of a hash. Stored studies hash the
    scores, so they must not change.
    """
    if not collection.candidates or not has_unordered_candidates(collection):
        return collection
    log.info("The candidates have no rank or score, so BM25 orders them.")
    index = collection.corpus.open_index(collection.language)
    run = reorder.shuffle_run(
        {key: hits for key, hits in collection.candidates.items() if key in collection.queries}
    )
    for query_id, hits in track_progress(run.items(), "Ordering", len(run)):
        scores = index.score(collection.queries[query_id], hits)
        hits.update({passage_id: score for passage_id, score in scores.items() if score > 0})
    return replace(collection, candidates=run or collection.candidates)


def _break_ties(query_id: str, hits: dict[str, float]) -> dict[str, float]:
    """Make scores distinct, in hash order. Ties would be ordered by id, which may correlate with labels."""
    score = float("inf")
    ranking = sorted(hits, key=lambda key: (-hits[key], stable_hash(query_id, key)))
    return {key: (score := min(hits[key], score - _TIE_STEP)) for key in ranking}


def get_first_stage(collection: Collection, depth: int) -> Run:
    """The ordered candidates of each query that has any."""
    return dict(iterate_first_stage(collection, depth))


def iterate_first_stage(collection: Collection, depth: int) -> Iterator[tuple[str, dict[str, float]]]:
    """`get_first_stage` as a stream."""
    if run := order_candidates(collection).candidates:
        items: Iterator[tuple[str, dict[str, float]]] = (
            (key, run.get(key, {})) for key in collection.queries
        )
    else:
        items = search_queries(collection, max(depth, _MIN_CANDIDATES))
    has_ties = has_unordered_candidates(collection)
    found_count = 0
    for query_id, hits in items:
        if hits:
            found_count += 1
            yield query_id, _break_ties(query_id, hits) if has_ties else hits
    if not found_count:
        raise ResiftError(
            f"No {collection.split} query of {collection.name} has a candidate. Check the corpus."
        )
    query_count = len(collection.queries)
    if collection.candidates and (missing_count := query_count - found_count):
        log.warning("%d of %d %s queries have no candidates.", missing_count, query_count, collection.split)
