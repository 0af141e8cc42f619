"""Sampling each query's negatives from the first stage, the judgments or the whole corpus."""

import heapq
import random
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain, zip_longest

from resift.data.collection import Collection
from resift.data.splits import normalize_text
from resift.data.trec import Run, rank_passages
from resift.sampling.groups import Passage, PassagesByQuery, deduplicate_passages
from resift.sampling.options import SamplingOptions

_RANDOM_POOL_SIZE = 100_000
"""Random negatives come from a sample of the corpus with at most this many passages."""


def find_relevant_ids(collection: Collection, negative_level: int) -> dict[str, set[str]]:
    """For each query, the passages graded above `negative_level` for any query with the same text."""
    ids_by_text: dict[str, set[str]] = defaultdict(set)
    for query_id, grades in collection.qrels.items():
        ids_by_text[normalize_text(collection.queries[query_id])].update(
            passage_id for passage_id, grade in grades.items() if grade > negative_level
        )
    return {query_id: ids_by_text[normalize_text(text)] for query_id, text in collection.queries.items()}


def sample_negatives(
    collection: Collection,
    first_stage: Run,
    counts: Mapping[str, int],
    excluded: Mapping[str, Mapping[str, str]],
    options: SamplingOptions,
) -> PassagesByQuery:
    """Up to `counts[query_id]` distinct passages, none with an id or a text in `excluded[query_id]`."""
    random_pool = _sample_corpus_ids(collection, options.seed) if options.uses_source("random") else []
    pending_ids = {
        query_id: _shuffle_source_ids(
            collection, query_id, first_stage, random_pool, count + len(excluded[query_id]), options
        )
        for query_id, count in counts.items()
    }
    negatives: PassagesByQuery = {query_id: [] for query_id in counts}
    # A lookup of texts can scan the corpus, so each one covers twice the missing negatives of all queries.
    while pending_ids:
        batch = {
            query_id: passage_ids[: 2 * (counts[query_id] - len(negatives[query_id])) + 4]
            for query_id, passage_ids in pending_ids.items()
        }
        texts = _find_texts(collection, batch)
        for query_id, passage_ids in batch.items():
            allowed = [
                Passage(passage_id, texts.get(passage_id, ""))
                for passage_id in passage_ids
                if passage_id not in excluded[query_id]
            ]
            negatives[query_id] = deduplicate_passages(
                negatives[query_id] + allowed, counts[query_id], excluded[query_id].values()
            )
        pending_ids = {
            query_id: remaining_ids
            for query_id, passage_ids in pending_ids.items()
            if len(negatives[query_id]) < counts[query_id]
            and (remaining_ids := passage_ids[len(batch[query_id]) :])
        }
    return negatives


def _find_texts(collection: Collection, ids_by_query: Mapping[str, list[str]]) -> Mapping[str, str]:
    """A judged passage may be missing from the corpus. Any other missing passage is an error."""
    texts = collection.corpus.find_texts(set(chain.from_iterable(ids_by_query.values())))
    collection.passages(
        passage_id
        for query_id, passage_ids in ids_by_query.items()
        for passage_id in passage_ids
        if passage_id not in texts and passage_id not in collection.qrels.get(query_id, ())
    )
    return texts


def _shuffle_source_ids(
    collection: Collection,
    query_id: str,
    first_stage: Run,
    random_pool: list[str],
    count: int,
    options: SamplingOptions,
) -> list[str]:
    """The ids of the query's possible negatives, in sampling order. `mixed` interleaves the sources."""
    rng = random.Random(f"{options.seed} negatives {query_id}")
    grades = collection.qrels.get(query_id, {})
    ids_by_source = {
        "retrieved": rank_passages(first_stage.get(query_id, {}))[options.skip_top :],
        "random": rng.sample(random_pool, min(len(random_pool), 2 * count + 50)),
        "judged": sorted(passage_id for passage_id in grades if grades[passage_id] <= options.negative_level),
    }
    shuffled = [
        rng.sample(ids, len(ids)) for source, ids in ids_by_source.items() if options.uses_source(source)
    ]
    interleaved = chain.from_iterable(zip_longest(*shuffled))
    return list(dict.fromkeys(passage_id for passage_id in interleaved if passage_id is not None))


def _sample_corpus_ids(collection: Collection, seed: int) -> list[str]:
    rng = random.Random(f"{seed} corpus")
    passage_ids = (passage_id for passage_id, _ in collection.corpus)
    return sorted(heapq.nsmallest(_RANDOM_POOL_SIZE, passage_ids, key=lambda _: rng.random()))
