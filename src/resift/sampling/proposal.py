"""The first step of sampling, and the only one that reads the corpus: selecting queries and passages."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass

from resift.data.collection import Collection
from resift.data.trec import Qrels, Run, rank_passages
from resift.errors import ResiftError
from resift.hashing import stable_hash
from resift.pipeline.candidates import get_first_stage, has_unordered_candidates
from resift.pipeline.retrieval import retrieve
from resift.sampling.groups import Passage, PassagesByQuery, deduplicate_passages
from resift.sampling.negatives import find_relevant_ids, sample_negatives
from resift.sampling.options import SamplingOptions

_DEFAULT_MAX_POSITIVES = 10
_DEFAULT_MAX_RANK = 100
_CANDIDATES_PER_POSITIVE = 5
"""Without judgments, the teacher scores this many top candidates for each positive."""


@dataclass(frozen=True)
class GroupProposal:
    """The passages that groups are built from, before a teacher scores them."""

    collection_name: str
    options: SamplingOptions
    queries: dict[str, str]
    qrels: Qrels
    positives: PassagesByQuery
    """Without judgments, the top candidates, among which the teacher selects."""
    negatives: PassagesByQuery


def propose_groups(collection: Collection, options: SamplingOptions) -> GroupProposal:
    _check_options(collection, options)
    if not collection.candidates and (options.uses_source("retrieved") or not collection.qrels):
        collection.corpus.open_index(collection.language)  # The index also speeds up lookups by id.
    query_ids = sorted(collection.queries, key=lambda query_id: stable_hash(options.seed, query_id))
    select_passages = _select_judged_passages if collection.qrels else _select_unjudged_passages
    positives, negatives = select_passages(collection, query_ids, options)
    return GroupProposal(
        collection.name,
        options,
        {query_id: collection.queries[query_id] for query_id in positives},
        {query_id: collection.qrels[query_id] for query_id in positives if collection.qrels},
        positives,
        negatives,
    )


def get_positive_limit(options: SamplingOptions) -> int:
    """Per judged query."""
    return options.num_positives or (1 if options.num_queries else _DEFAULT_MAX_POSITIVES)


def _check_options(collection: Collection, options: SamplingOptions) -> None:
    if not collection.qrels and not options.teacher:
        raise ResiftError(
            f"{collection.name} has no judgments in the split {collection.split!r}. "
            "Add judgments, or label it with a model by passing --teacher."
        )
    if options.negative_level >= collection.relevance_level:
        raise ResiftError(
            f"negative_level={options.negative_level} must be less than "
            f"relevance_level={collection.relevance_level}, or positives would also be negatives."
        )
    grades = (grade for judgments in collection.qrels.values() for grade in judgments.values())
    if options.negatives_from == "judged" and not any(grade <= options.negative_level for grade in grades):
        raise ResiftError(
            f"negatives_from='judged' requires judgments of grade {options.negative_level} or lower, "
            f"but {collection.name} has none. Use --negatives-from retrieved."
        )


def _select_judged_passages(
    collection: Collection, query_ids: list[str], options: SamplingOptions
) -> tuple[PassagesByQuery, PassagesByQuery]:
    """Return the positives and the negatives."""
    positive_count = get_positive_limit(options)
    relevant_ids = find_relevant_ids(collection, options.negative_level)
    texts = collection.corpus.find_texts(set().union(*relevant_ids.values()))
    positives = _sample_positives(collection, query_ids, texts, options, positive_count)
    first_stage = (
        _retrieve_candidates(collection, list(positives), options, positive_count)
        if options.uses_source("retrieved")
        else {}
    )
    excluded = {
        query_id: {passage_id: texts.get(passage_id, "") for passage_id in relevant_ids[query_id]}
        for query_id in positives
    }
    counts = {query_id: len(passages) * options.num_negatives for query_id, passages in positives.items()}
    if options.teacher:  # A third more, to replace those that the teacher drops.
        counts = {query_id: count + math.ceil(count / 3) for query_id, count in counts.items()}
    return positives, sample_negatives(collection, first_stage, counts, excluded, options)


def _select_unjudged_passages(
    collection: Collection, query_ids: list[str], options: SamplingOptions
) -> tuple[PassagesByQuery, PassagesByQuery]:
    """Return the top candidates, and a sample of other passages."""
    positive_count = options.num_positives or 1
    first_stage = _retrieve_candidates(collection, query_ids[: options.num_queries], options, positive_count)
    top_ids = {
        query_id: rank_passages(scores)[: _CANDIDATES_PER_POSITIVE * positive_count]
        for query_id, scores in first_stage.items()
    }
    texts = collection.passages(passage_id for passage_ids in top_ids.values() for passage_id in passage_ids)
    top_texts = {
        query_id: {passage_id: texts[passage_id] for passage_id in passage_ids}
        for query_id, passage_ids in top_ids.items()
    }
    top_candidates = {
        query_id: deduplicate_passages(Passage(*item) for item in candidates.items())
        for query_id, candidates in top_texts.items()
    }
    # Top candidates that the teacher does not select can supply some of the negatives.
    reused_count = _CANDIDATES_PER_POSITIVE - 2 if options.allows_top_negatives else 0
    counts = dict.fromkeys(top_ids, positive_count * max(2, options.num_negatives - reused_count))
    return top_candidates, sample_negatives(collection, first_stage, counts, top_texts, options)


def _sample_positives(
    collection: Collection,
    query_ids: list[str],
    texts: Mapping[str, str],
    options: SamplingOptions,
    positive_count: int,
) -> PassagesByQuery:
    """The selected queries and their positives. Queries with `positive_count` positives take precedence."""
    level = collection.relevance_level
    positives: PassagesByQuery = {}
    for query_id in query_ids:
        grades = collection.qrels.get(query_id, {})
        passage_ids = sorted(passage_id for passage_id, grade in grades.items() if grade >= level)
        random.Random(f"{options.seed} positives {query_id}").shuffle(passage_ids)
        passages = deduplicate_passages(
            (Passage(passage_id, texts.get(passage_id, "")) for passage_id in passage_ids),
            max(positive_count, options.min_positives),
        )
        if len(passages) >= options.min_positives:
            positives[query_id] = passages[:positive_count]
    if not positives:
        raise ResiftError(
            f"No {collection.split} query of {collection.name} has {options.min_positives} or more non-empty "
            f"passages of grade {level} or more. Check --relevance-level and the passage ids."
        )
    return dict(
        sorted(positives.items(), key=lambda item: len(item[1]) < positive_count)[: options.num_queries]
    )


def _retrieve_candidates(
    collection: Collection, query_ids: list[str], options: SamplingOptions, positive_count: int
) -> Run:
    """The first stage of `query_ids`, down to `max_rank`."""
    depth = options.max_rank or max(
        _DEFAULT_MAX_RANK, options.skip_top + 2 * positive_count * options.num_negatives
    )
    selected = collection.select_queries(query_ids)
    if not selected.candidates:
        return retrieve(selected, depth)
    run = get_first_stage(selected, depth) if has_unordered_candidates(selected) else selected.candidates
    return {
        query_id: {
            passage_id: run[query_id][passage_id]
            for passage_id in rank_passages(run.get(query_id, {}))[:depth]
        }
        for query_id in query_ids
    }
