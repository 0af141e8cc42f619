"""Loading a validated `Collection` from a directory, a file or an ir_datasets id."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from resift.data.collection import Collection, Split
from resift.data.lines import find_location
from resift.data.options import ColumnNames, LabelMap, TableOptions
from resift.data.query_store import select_queries
from resift.data.readers.detect import OpenedSource, Source, open_source
from resift.data.readers.webap import Negatives
from resift.data.splits import Purpose, choose_split, exclude_evaluation_queries, is_test_split
from resift.data.tables.sources import split_sheet_path
from resift.data.trec import Qrels, RunSource, RunView, read_run_source
from resift.errors import ResiftError
from resift.progress import log


def load(
    data: Source,
    *,
    split: str | None = None,
    candidates: RunSource | None = None,
    relevance_level: int | None = None,
    language: str | None = None,
    negatives: Negatives = "normal",
    seed: int = 0,
    columns: ColumnNames | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
    purpose: Purpose = "evaluate",
) -> Collection:
    """Read one split of a directory, a file, a table in memory, or an ir_datasets id or dataset.

    `candidates`, `relevance_level` and `language` override the collection's own, also in a `Collection`
    given as `data`. `columns` maps roles to a table's column names, `label_map` maps word labels to grades,
    and `encoding` is that of the files. `negatives` and `seed` set the lengths of WebAP's negatives.
    A corpus in separate files is not read until passages are requested.

    `purpose` selects the default split: `test` to evaluate; `train` to train, without the queries that dev
    or test also has; a judged `dev` to validate; and the first of `dev`, `train` and `test` to tune.
    """
    options = TableOptions.from_keywords(columns, label_map, encoding)
    return load_with_options(
        data, options, split, candidates, relevance_level, language, purpose, negatives, seed
    )


def load_with_options(
    data: Source,
    options: TableOptions,
    split: str | None,
    candidates: RunSource | None,
    relevance_level: int | None,
    language: str | None,
    purpose: Purpose = "evaluate",
    negatives: Negatives = "normal",
    seed: int = 0,
) -> Collection:
    options = replace(options, is_shared=not isinstance(candidates, Mapping | None))
    if isinstance(data, Collection) and purpose in ("evaluate", "tune"):
        split = split or data.split
        if candidates is None and (split, relevance_level, language) == (data.split, None, None):
            return data
    elif isinstance(data, Collection) and purpose == "train" and not is_test_split(data.split):
        split = split or data.split
    source = open_source(data, options, negatives, seed)
    name = choose_split(source.name, list(source.splits), split, purpose)
    collection = read_split(source, name, candidates, relevance_level, language)
    if isinstance(data, Collection):
        collection = replace(collection, own_candidates_file=data.own_candidates_file)
        if candidates is None and name == data.split:
            collection = replace(collection, candidates_file=data.candidates_file)
    if purpose == "validate" and not collection.qrels:
        raise ResiftError(f"{source.name} has no judged dev split. Omit dev to hold out training queries.")
    if purpose != "train":
        return collection
    if not split and len(source.splits) == 1 and name != "train":
        log.warning(
            "%s has one split, so none of its queries is left to test on. "
            "To keep some, add a split column with train, dev and test.",
            source.name,
        )
    return exclude_evaluation_queries(collection, source.splits)


def load_judged(
    data: Source,
    *,
    split: str | None = None,
    columns: ColumnNames | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
) -> Collection:
    """`load`, for a caller that also passes `columns` to `read_run`, so that the collection may lack some."""
    if isinstance(data, Collection):
        return load(data, split=split)
    source = open_source(data, TableOptions.from_keywords(columns, label_map, encoding, is_shared=True))
    return read_split(source, split)


def read_split(
    source: OpenedSource,
    split: str | None,
    candidates: RunSource | None = None,
    relevance_level: int | None = None,
    language: str | None = None,
) -> Collection:
    """Read and validate one split, and apply the caller's overrides."""
    split = choose_split(source.name, list(source.splits), split)
    if relevance_level is not None and relevance_level < 1:
        raise ResiftError(
            f"relevance_level={relevance_level} would count every judged passage as relevant. Use 1 or more."
        )
    contents = source.splits[split]()
    if not contents.queries:
        raise ResiftError(f"{source.name} has no queries in the split {split!r}. Add some.")
    qrels = _match_qrels_to_queries(contents, source.name)
    queries = {
        query_id: text for query_id, text in contents.queries.items() if query_id in qrels or not qrels
    }
    if len(source.splits) == 1 and (unjudged_count := len(contents.queries) - len(queries)):
        log.info(
            "%d of %d queries have no judgments, and are left out.", unjudged_count, len(contents.queries)
        )
    if isinstance(candidates, Iterator):  # `read_other` reads them again.
        candidates = list(candidates)
    run_source = contents.candidates if candidates is None else candidates
    run = _read_candidates(contents, candidates, source.options)
    if run is not None:
        run = select_queries(run, queries)
    if run is not None and not run:
        problem = f"The candidates have no query of the split {split!r}, such as {min(queries)!r}"
        if candidates is not None:
            raise ResiftError(f"{problem}. Check --split and --candidates.")
        log.warning("%s: BM25 is used instead.", problem)
    return Collection(
        name=source.name,
        corpus=contents.corpus,
        queries=queries,
        qrels=qrels,
        candidates=run or None,
        relevance_level=relevance_level or contents.relevance_level,
        language=parse_language(language or contents.language),
        split=split,
        splits=tuple(source.splits),
        candidates_file=split_sheet_path(run_source)[0] if isinstance(run_source, str | Path) else None,
        path=source.path,
        read_other=lambda other: read_split(source, other, candidates, relevance_level, language),
        own_candidates_file=contents.candidates if isinstance(contents.candidates, Path) else None,
    )


def _match_qrels_to_queries(contents: Split, source_name: str) -> Qrels:
    """The judgments of the queries that have a text. Quepid's judgments name a query by that text."""
    qrels = {query_id: grades for query_id, grades in contents.qrels.items() if query_id in contents.queries}
    missing = [query_id for query_id in contents.qrels if query_id not in qrels]
    if missing and not qrels:
        qrels = {
            query_id: contents.qrels[text]
            for query_id, text in contents.queries.items()
            if text in contents.qrels
        }
        texts = set(contents.queries.values())
        missing = [query_id for query_id in contents.qrels if query_id not in texts]
    if missing:
        location = find_location(missing[0], contents.qrels_file) or source_name
        problem = f"{location}: the query {missing[0]!r} has no text"
        if not qrels:
            raise ResiftError(
                f"{problem}, nor has any judged query. Use the queries' ids, like {min(contents.queries)!r}."
            )
        log.warning(
            "%s. %d of %d judged queries lack one, and are left out.",
            problem,
            len(missing),
            len(contents.qrels),
        )
    return qrels


def _read_candidates(contents: Split, candidates: RunSource | None, options: TableOptions) -> RunView | None:
    """The caller's candidates, or else the split's own."""
    if candidates is None:
        if not isinstance(contents.candidates, Path):
            return contents.candidates() if callable(contents.candidates) else contents.candidates
        candidates = contents.candidates
    return read_run_source(candidates, replace(options, is_shared=True), "candidates")


def parse_language(language: str) -> str:
    if code := re.fullmatch(r"([a-z]{2}|none)([-_]\w+)?", language.lower()):
        return code[1]
    raise ResiftError(f"language={language!r} is unknown. Use a two-letter code such as en or fr, or none.")
