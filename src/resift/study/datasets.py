"""The test, validation and training queries of each fold."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from resift.data.collection import Collection
from resift.data.loading import load
from resift.data.splits import (
    exclude_queries,
    normalize_text,
    partition_queries,
    select_fold_texts,
    select_held_out_texts,
)
from resift.errors import ResiftError
from resift.hashing import stable_hash
from resift.models.hub import open_checkpoint
from resift.models.training_queries import TrainingQueries, read_training_queries
from resift.pipeline.candidates import get_first_stage, has_unordered_candidates, order_candidates
from resift.sampling.splits import select_validation_queries
from resift.study.spec import DataSpec, TestSetSpec
from resift.training.migration import hide_dev_variants, map_splits
from resift.training.validation import ValidationSet


@dataclass(frozen=True)
class Fold:
    """Determines the queries that a trial is validated and tested on."""

    data: DataSpec
    tests: tuple[TestSetSpec, ...]
    dev: str | None
    dev_query_count: int
    count: int | None
    """The number of folds. With None, the only fold consists of the data's own splits."""
    index: int
    start_models: tuple[tuple[str, str | None], ...]
    """The name and revision of every arm's starting model. Queries that any has seen are not tested."""


@dataclass(frozen=True)
class EvaluationSets:
    """The queries, candidates and judgments that a trial's model is evaluated on."""

    validation: ValidationSet
    tests: dict[str, ValidationSet]


class DatasetCache:
    """Loads each collection and builds each fold once, for all trials of a study."""

    def __init__(self, legacy_defaults: bool = False) -> None:
        """`legacy_defaults` continues a study that release 0.1.0 started."""
        self.legacy_defaults = legacy_defaults
        self.get_training_split = cache(
            lambda data: self.load_collection(data.model_dump() | {"purpose": "train"})
        )
        self.get_training_digest = cache(lambda data: _hash_collection(self.get_training_split(data)))
        self.get_fold_datasets = cache(partial(FoldDatasets, self))

    def load_collection(self, arguments: dict[str, Any]) -> Collection:
        """`resift.load`, with ordered candidates in every split. `candidates="bm25"` discards them."""
        uses_bm25 = arguments.get("candidates") == "bm25"
        collection = load(**(arguments | {"candidates": None} if uses_bm25 else arguments))
        if self.legacy_defaults:
            collection = hide_dev_variants(collection)
        if uses_bm25:
            return map_splits(collection, lambda split: replace(split, candidates=None))
        return map_splits(collection, order_candidates if self.legacy_defaults else _order_without_ties)


class FoldDatasets:
    """A fold's test sets, validation queries and training queries. No query text is in two of the three."""

    def __init__(self, datasets: DatasetCache, fold: Fold) -> None:
        self._datasets = datasets
        self._dev_query_count = fold.dev_query_count
        start_queries = _read_start_queries(fold)
        self._unfiltered_tests = {test.name: self._load_test(fold, test) for test in fold.tests}
        self.tests = {
            name: _drop_seen_queries(name, test, start_queries)
            for name, test in self._unfiltered_tests.items()
        }
        self._held_out_texts = [
            text for test in self._unfiltered_tests.values() for text in test.queries.values()
        ]
        self._dev_source, self.dev = self._load_dev(fold, start_queries)
        self._held_out_texts += self.dev.queries.values()
        self.get_evaluation_sets = cache(self._build_evaluation_sets)

    @cached_property
    def digest(self) -> str:
        test_digests = {name: _hash_collection(test) for name, test in self.tests.items()}
        return stable_hash(test_digests, _hash_collection(self.dev), self._dev_query_count)

    def get_seen_query_ids(self, test_name: str) -> set[str]:
        """The test queries that are excluded because a starting model was trained or selected on them."""
        return self._unfiltered_tests[test_name].queries.keys() - self.tests[test_name].queries.keys()

    def select_training_queries(self, data: DataSpec) -> Collection:
        return exclude_queries(self._datasets.get_training_split(data), self._held_out_texts)

    def _load_test(self, fold: Fold, test: TestSetSpec) -> Collection:
        overrides = test.get_data_overrides()
        if fold.count and test.can_use_folds:
            split = self._datasets.get_training_split(fold.data.model_copy(update=overrides))
            collection = _select_fold_queries(split, fold.index, fold.count)
        else:
            inherited = {} if test.data else fold.data.model_dump(exclude={"split"})
            collection = self._datasets.load_collection(inherited | overrides)
        if test.max_queries:
            texts = select_held_out_texts(collection.queries.values(), test.max_queries, fraction=1)
            collection, _ = partition_queries(collection, texts)
        if len(collection.qrels) < 2:
            raise ResiftError(
                f"The test {test.name!r} requires at least 2 judged queries in {collection.name}."
            )
        return _keep_one_positive(collection) if test.one_positive else collection

    def _load_dev(self, fold: Fold, start_queries: TrainingQueries) -> tuple[str, Collection]:
        """The name of the validation queries' source, and those queries."""
        dev = None
        if fold.dev:
            inherited = fold.data.model_dump(exclude={"data", "split", "candidates", "negatives"})
            candidates = "bm25" if fold.data.candidates == "bm25" else None
            dev = self._datasets.load_collection(
                inherited | {"data": fold.dev, "candidates": candidates, "purpose": "validate"}
            )
        source, dev = select_validation_queries(
            self.select_training_queries(fold.data), dev, fold.dev_query_count, start_queries
        )
        if not dev.qrels:
            raise ResiftError(f"{dev.name} has no judgments to validate on. Set dev to a judged collection.")
        return source, exclude_queries(dev, self._held_out_texts)

    def _build_evaluation_sets(self, depth: int) -> EvaluationSets:
        # The complete qrels make a test query without candidates count as 0.
        tests = {
            name: replace(
                ValidationSet.from_collection(name, test, depth, len(test.queries)), qrels=test.qrels
            )
            for name, test in self.tests.items()
        }
        validation = ValidationSet.from_collection(self._dev_source, self.dev, depth, self._dev_query_count)
        return EvaluationSets(validation, tests)


def _read_start_queries(fold: Fold) -> TrainingQueries:
    queries = TrainingQueries()
    for model, revision in fold.start_models:
        queries |= read_training_queries(open_checkpoint(model, revision).directory)
    return queries


def _select_fold_queries(collection: Collection, fold_index: int, fold_count: int) -> Collection:
    texts = collection.queries.values()
    if (text_count := len(set(map(normalize_text, texts)))) < 2 * fold_count:
        raise ResiftError(
            f"folds={fold_count} requires at least {2 * fold_count} distinct queries, "
            f"but {collection.name} has {text_count}."
        )
    # `partition_queries` would put a query in two folds if it occurs in two Unicode forms.
    fold_texts = select_fold_texts(texts, fold_index, fold_count)
    return collection.select_queries(
        [query_id for query_id, text in collection.queries.items() if normalize_text(text) in fold_texts]
    )


def _drop_seen_queries(test_name: str, collection: Collection, start_queries: TrainingQueries) -> Collection:
    query_ids = [query_id for query_id, text in collection.queries.items() if text not in start_queries]
    if len(query_ids) < 2:
        raise ResiftError(
            f"The test {test_name!r} requires at least 2 queries that no starting model was trained or "
            f"selected on, but has {len(query_ids)} of {len(collection.queries)}. Use another test or model."
        )
    return collection.select_queries(query_ids)


def _order_without_ties(collection: Collection) -> Collection:
    """Order unordered candidates once for all trials. Release 0.1.0 left equal BM25 scores tied."""
    if not has_unordered_candidates(collection):
        return collection
    return replace(collection, candidates=get_first_stage(collection, depth=0))


def _keep_one_positive(collection: Collection) -> Collection:
    """Keep one judgment per query, selected by hash among its relevant passages if it has any."""
    qrels = {}
    for query_id, grades in collection.qrels.items():
        relevant_ids = [
            passage_id for passage_id in grades if grades[passage_id] >= collection.relevance_level
        ]
        kept_id = min(relevant_ids or grades, key=partial(stable_hash, query_id))
        qrels[query_id] = {kept_id: grades[kept_id]}
    return replace(collection, qrels=qrels)


def _hash_collection(collection: Collection) -> str:
    """The hash covers the content and not the path, so that a study's data can be moved."""
    return stable_hash(
        collection.corpus.compute_fingerprint(),
        collection.queries,
        collection.qrels,
        collection.candidates,
        collection.relevance_level,
        collection.language,
    )
