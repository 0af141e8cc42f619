"""Selection of the reader for a directory, a file or an ir_datasets id."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from resift.data.collection import Collection, Split, Splits
from resift.data.formats import detect_source_kind
from resift.data.options import ColumnNames, TableOptions
from resift.data.readers import (
    catalog,
    directory,
    documents,
    longeval,
    nfl6,
    parts,
    table,
    webap,
    wikipassageqa,
)
from resift.data.splits import SPLIT_ALIASES, canonicalize_splits
from resift.data.tables.memory import get_package_names, is_table_data
from resift.data.tables.sources import (
    COLUMNAR_SUFFIXES,
    WORKBOOK_SUFFIXES,
    Shards,
    TableData,
    is_workbook,
    split_sheet_path,
)
from resift.errors import ResiftError
lazy from resift.data.readers.sheets import has_collection, read_workbook

_COLUMNAR_SUFFIX = "|".join(map(re.escape, COLUMNAR_SUFFIXES))
_TABLE_SUFFIX = rf"\.(tsv|csv|jsonl?)(\.gz)?|{_COLUMNAR_SUFFIX}|{'|'.join(map(re.escape, WORKBOOK_SUFFIXES))}"
_TABLE_NAME = rf"^(train|dev|test|{'|'.join(SPLIT_ALIASES)})({_TABLE_SUFFIX}|[._-]\d.*({_COLUMNAR_SUFFIX}))$"
_UNSUPPORTED_KINDS = {
    "archive": "is an archive. Unpack it, and pass the directory",
    "run": "is a run, not a collection. Pass the collection, and this file as --candidates",
    "training_set": "is a training set, which only `resift train` reads. Pass its collection",
}


class Dataset(Protocol):
    """An ir_datasets dataset."""

    def has_docs(self) -> bool: ...


Source = str | Path | Dataset | Collection | TableData


class OpenedSource(NamedTuple):
    """A collection's name, its splits by canonical name, and its file or directory if it has one."""

    name: str
    splits: Splits
    options: TableOptions
    path: Path | None = None


def open_source(
    data: Source, options: TableOptions, negatives: webap.Negatives = "normal", seed: int = 0
) -> OpenedSource:
    """Find the splits of a source. Each is read when its function is called."""
    if isinstance(data, Collection):
        names = data.splits if data.read_other else [data.split]
        return OpenedSource(
            data.name, {name: partial(_get_split, data, name) for name in names}, options, data.path
        )
    if not isinstance(data, str | Path):
        if hasattr(data, "has_docs"):
            return OpenedSource("dataset", catalog.read_dataset("dataset", data), options)
        return OpenedSource(type(data).__name__, canonicalize_splits(_read_data(data, options)), options)
    path, sheet_name = split_sheet_path(Path(data).expanduser())
    if path.is_file() and is_workbook(path):
        splits = read_workbook(path, sheet_name, options)
        return OpenedSource(Path(data).name, canonicalize_splits(splits), options, path.resolve())
    if path.is_dir() or path.is_file():
        splits = (_read_directory if path.is_dir() else _read_file)(path, options, negatives, seed)
        name = path.resolve().name if path.is_dir() else path.name
        return OpenedSource(name, canonicalize_splits(splits), options, path.resolve())
    if isinstance(data, str) and _is_dataset_id(data):
        return OpenedSource(data, canonicalize_splits(catalog.read_catalog(data)), options)
    raise ResiftError(f"{data} is not a file or directory. Check the path.")


def is_collection(data: Source, *, columns: ColumnNames | None = None, encoding: str | None = None) -> bool:
    """Whether `data` is a collection, as opposed to judgments alone. It consumes an iterator."""
    options = TableOptions.from_keywords(columns, None, encoding)
    if isinstance(data, Mapping):
        return _is_part_mapping(data) or _is_split_mapping(data)
    if not isinstance(data, str | Path):
        return not is_table_data(data) or table.has_texts(cast("TableData", data), options)
    path, sheet_name = split_sheet_path(Path(data).expanduser())
    if path.is_file():
        return (
            has_collection(path, sheet_name, options) if is_workbook(path) else table.has_texts(path, options)
        )
    if path.is_dir():
        tables = {} if _has_split_tables(path) else directory.find_columnar_tables(path)
        return len(tables) != 1 or table.has_texts(next(iter(tables.values())), options)
    # An ir_datasets id has no suffix. Any other absent name is a mistyped file.
    return isinstance(data, str) and not path.exists() and _is_dataset_id(data) and not path.suffix


def _has_split_tables(path: Path) -> bool:
    """Whether the directory has a split's table in a format that is not columnar."""
    names = (entry.name.lower() for entry in path.iterdir())
    return any(re.search(_TABLE_NAME, name) and not name.endswith(COLUMNAR_SUFFIXES) for name in names)


def _is_part_mapping(data: Mapping[Any, Any]) -> bool:
    return "corpus" in data and "queries" in data


def _is_split_mapping(data: Mapping[Any, Any]) -> bool:
    """Whether `data` maps split names to tables, as a `datasets.DatasetDict` does."""
    has_split_name = any(directory.find_split_name(str(key)) == str(key).lower() for key in data)
    return (has_split_name or "datasets" in get_package_names(data)) and all(
        is_table_data(value) and not isinstance(value, Mapping) for value in data.values()
    )


def _read_data(data: Any, options: TableOptions) -> Splits:
    if not is_table_data(data):
        raise ResiftError(
            f"{data!r:.80} is not a collection. Pass a path, a data frame, a list of dicts, "
            "or an ir_datasets id or dataset."
        )
    if isinstance(data, Mapping) and _is_part_mapping(data):
        return parts.read_part_mapping(data, options)
    if isinstance(data, Mapping) and _is_split_mapping(data):
        return table.read_tables({str(split): rows for split, rows in data.items()}, options)
    return table.read_tables({"test": data}, options)


def _is_dataset_id(name: str) -> bool:
    has_file_suffix = re.search(rf"(\.txt|\.gz|{_TABLE_SUFFIX})$", name.lower())
    return bool(re.fullmatch(r"\w[\w./-]*", name)) and not has_file_suffix


def _get_split(collection: Collection, name: str) -> Split:
    split = collection.read_other(name) if collection.read_other and name != collection.split else collection
    return Split(
        split.corpus, split.queries, split.qrels, split.candidates, split.relevance_level, split.language
    )


def _read_file(path: Path, options: TableOptions, negatives: webap.Negatives, seed: int) -> Splits:
    match detect_source_kind(path):
        case kind if kind in _UNSUPPORTED_KINDS:
            raise ResiftError(f"{path} {_UNSUPPORTED_KINDS[kind]}.")
        case "webap":
            return webap.read_webap(path, negatives, seed)
        case "nfl6":
            return nfl6.read_nfl6(path)
        case "id_triples":
            return table.read_id_triples(path, options)
    return _read_tables({directory.find_split_name(path.name) or "test": path}, options)


def _read_directory(path: Path, options: TableOptions, negatives: webap.Negatives, seed: int) -> Splits:
    if not directory.has_corpus_and_queries(path) or (path / "Documents" / "Trec").is_dir():
        if corpus_directory := _find_unique(path, "Documents/Trec"):
            return longeval.read_longeval_2023(corpus_directory.parents[1])
        if corpus_directory := _find_unique(path, "Trec"):
            return longeval.read_longeval_2025(corpus_directory.parent)
        if file := _find_unique(path, "grade.trectext_patched") or next(path.glob("nf[lL]6.json*"), None):
            return _read_file(file, options, negatives, seed)
        if tables := directory.find_files_by_split(path, _TABLE_NAME):
            return _read_tables(tables, options)
        if shards := directory.find_columnar_tables(path):
            return table.read_tables(shards, options)
    corpus = documents.find_document_corpus(path, options)
    if corpus and not documents.has_queries(path):
        raise documents.MissingQueriesError(path, corpus)
    return directory.read_directory(path, replace(options, is_shared=True), corpus)


def _read_tables(files: Mapping[str, Path | Shards], options: TableOptions) -> Splits:
    paths = {split: file for split, file in files.items() if isinstance(file, Path)}
    first_file = next(iter(paths.values()), None)
    if first_file and detect_source_kind(first_file) == "wikipassageqa":
        return wikipassageqa.read_wikipassageqa(paths, first_file.with_name("document_passages.json"))
    return table.read_tables(files, options)


def _find_unique(path: Path, name: str) -> Path | None:
    """The only match of `name` within three directory levels, the depth of the publishers' archives."""
    matches = [match for depth in range(4) for match in sorted(path.glob("*/" * depth + name))]
    if len(matches) > 1:
        raise ResiftError(
            f"{path} contains both {matches[0]} and {matches[1]}. Pass one collection's directory."
        )
    return matches[0] if matches else None
