"""The collections of ir_datasets, which also downloads them."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from resift.data.collection import Split, Splits
from resift.data.corpus import Corpus
from resift.data.passages import Entry
from resift.data.readers.directory import find_split_name
from resift.data.trec import Run, group_by_query
from resift.errors import ResiftError, require_extra

# The relevance level of each scale whose grade 1 is not relevant, by the prefix of that grade's definition.
_RELEVANCE_LEVELS = {
    "It is completely out of context": 3,  # ANTIQUE, whose grade 2 "does not answer the question".
    "Related: The passage seems related": 2,  # TREC DL passages.
    "Slightly meets": 2,  # TREC CAsT.
    "Excluded": 2,  # TREC Clinical Trials.
    "Not Valuable": 2,  # CODEC.
}


def read_catalog(name: str) -> Splits:
    """An id with judgments is one split. The splits of any other id are its direct children."""
    with require_extra(
        "datasets", f"{name} is not a file or directory: check the path. If it is an ir_datasets id, it"
    ):
        import ir_datasets
    try:
        dataset = ir_datasets.load(name)
    except KeyError:
        raise ResiftError(
            f"{name} is not a file, a directory or an ir_datasets id. Check its spelling."
        ) from None
    split_ids = {
        child_id.rpartition("/")[2]: child_id
        for child_id in list(ir_datasets.registry)
        if child_id.rpartition("/")[0] == name and ir_datasets.load(child_id).has_queries()
    }
    if dataset.has_qrels() or not split_ids:
        split_ids = {find_split_name(name.rpartition("/")[2]) or find_split_name(name) or "test": name}

    def read_split(dataset_id: str) -> Split:
        dataset = ir_datasets.load(dataset_id)
        _check_dataset(dataset_id, dataset)
        corpus_id = ir_datasets.docs_parent_id(dataset_id)  # Splits that share documents share one index.
        corpus = Corpus(
            corpus_id,
            partial(_read_entries, corpus_id, dataset),
            lambda: (ir_datasets.__version__, dataset.docs_count()),
            lambda ids: {doc.doc_id: doc.default_text() for doc in dataset.docs_store().get_many_iter(ids)},
        )
        return _build_split(dataset_id, dataset, corpus)

    return {split: partial(read_split, dataset_id) for split, dataset_id in split_ids.items()}


def read_dataset(name: str, dataset: Any) -> Splits:
    """A dataset object, as from `ir_datasets.create_dataset`. It is streamed, since its files may change."""
    _check_dataset(name, dataset)
    corpus = Corpus.from_stream(name, partial(_read_entries, name, dataset))
    return {"test": partial(_build_split, name, dataset, corpus)}


def get_relevance_level(name: str, dataset: Any) -> int:
    """The lowest grade that is relevant according to the dataset's definitions."""
    if name == "beir/msmarco/test":  # TREC DL 2019's judgments, without their definitions.
        return 2
    definition = (dataset.qrels_defs() or {}).get(1, "") if dataset.has_qrels() else ""
    return next((level for prefix, level in _RELEVANCE_LEVELS.items() if definition.startswith(prefix)), 1)


def _check_dataset(name: str, dataset: Any) -> None:
    for entity in ("docs", "queries"):
        if not dataset.has(entity) or not hasattr(getattr(dataset, f"{entity}_cls")(), "default_text"):
            raise ResiftError(f"{name} has no {entity} with a default text. Use a dataset that has them.")


def _read_entries(name: str, dataset: Any) -> Iterator[Entry]:
    return ((doc.doc_id, doc.default_text(), name) for doc in dataset.docs_iter())


def _build_split(name: str, dataset: Any, corpus: Corpus) -> Split:
    def read_candidates() -> Run:
        return group_by_query(
            (hit.query_id, hit.doc_id, float(hit.score)) for hit in dataset.scoreddocs_iter()
        )

    qrels: Iterable[Any] = dataset.qrels_iter() if dataset.has_qrels() else ()
    return Split(
        corpus,
        {query.query_id: query.default_text() for query in dataset.queries_iter()},
        group_by_query((qrel.query_id, qrel.doc_id, qrel.relevance) for qrel in qrels),
        read_candidates if dataset.has_scoreddocs() else None,
        get_relevance_level(name, dataset),
        dataset.docs_lang() or "en",
    )
