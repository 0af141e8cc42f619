"""A directory whose files are identified by name: BEIR, MS MARCO, TREC DL, LongEval Sci and others."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

from resift.data.collection import Split, Splits
from resift.data.corpus import Corpus
from resift.data.lines import get_suffix
from resift.data.options import TableOptions
from resift.data.passages import Entry, read_queries
from resift.data.splits import SPLIT_ALIASES
from resift.data.tables.json_rows import read_json
from resift.data.tables.sources import (
    COLUMNAR_SUFFIXES,
    WORKBOOK_SUFFIXES,
    Shards,
    get_table_name,
    is_hidden,
    list_columnar_files,
    make_shards,
)
from resift.data.tables.text import read_tsv
from resift.data.trec import Run, group_by_query, read_qrels_source
from resift.errors import ResiftError
from resift.format_version import check_format_version
from resift.progress import log

SETTINGS_FILE = "collection.json"

CORPUS_PATTERN = r"^(corpus|collection|passages|docs|documents)(?![a-z])|^msmarco_(v2_passage|passage_\d)"
QUERIES_PATTERN = "queries|topics"
_RUNS_PATTERN = r"^top1000\.|^passv2_.*_top100|^20\d\d_passage_top100|^msmarco-passagetest.*top1000"
_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".tsv", ".csv", ".txt", ".trec", ".qrels", "")
_BINARY_SUFFIXES = (*COLUMNAR_SUFFIXES, *WORKBOOK_SUFFIXES)
# What Spark, Dask and `datasets` write beside a table's shards.
_METADATA_NAME = re.compile(
    r"_(SUCCESS|(common_)?metadata|committed_.*|started_.*)|(state|dataset_info|dataset_dict)\.json|cache-.*\.arrow"
)
_TREC_DL = re.compile(
    r"^(?:msmarco-(?:passage)?test20|20(?=\d\d(?:qrels-pass|\.qrels\.pass|_queries|_passage_top))|\w+\.dl)(\d\d)"
)
_SPLIT = re.compile(
    rf"(?<![a-z])(train|test|{'|'.join(SPLIT_ALIASES)}|(dev|eval)\d?([._-](small|subset))?)(?![a-z])"
)
_SHARD = re.compile(
    r"(corpus|collection|passages|docs|documents|msmarco_passage)[._-]?(part|shard|chunk)?[._-]?\d+(-of-\d+)?"
    r"(?P<suffix>\.[a-z]+)?"
)
_TOP1000_COLUMNS = ("qid", "pid", "query", "passage")


@dataclass(frozen=True)
class Settings:
    """The keys of `collection.json`."""

    version: int = 1
    relevance_level: int | None = None
    language: str = "en"
    candidates: str | None = None


def read_directory(directory: Path, options: TableOptions, documents: Corpus | None = None) -> Splits:
    """`documents` is the corpus, if that is not in tables."""
    settings = read_settings(directory / SETTINGS_FILE)
    queries_files = find_files_by_split(directory, QUERIES_PATTERN)
    qrels_files = find_files_by_split(directory, "qrels")
    run_files = {
        split: file
        for split, file in find_files_by_split(directory, _RUNS_PATTERN).items()
        if isinstance(file, Path)
    }
    top1000_files = [file for file in run_files.values() if "top1000" in file.name]
    corpus = documents or (read_corpus(directory, options) if queries_files else None)
    if not queries_files or not (corpus or top1000_files):
        raise ResiftError(
            f"{directory} has no {'corpus' if queries_files else 'queries'} file. "
            "A collection directory contains corpus.jsonl, queries.jsonl and optionally qrels/test.tsv. "
            "TSV, CSV, gzip, Parquet and Excel are accepted too."
        )
    corpus = corpus or Corpus.from_files(top1000_files, _read_top1000_entries)

    def read_split(split: str) -> Split:
        base_split = split.partition(".")[0]  # dev.small inherits from dev the files that it lacks.
        if not (
            queries_file := queries_files.get(split) or queries_files.get(base_split) or queries_files.get("")
        ):
            raise ResiftError(f"{directory} has no queries for the split {split!r}. Add queries.{split}.tsv.")
        qrels_file = qrels_files.get(split) or qrels_files.get("")
        run_file = (
            directory / settings.candidates
            if settings.candidates
            else run_files.get(split) or run_files.get(base_split)
        )
        return Split(
            corpus,
            read_queries(queries_file, options),
            read_qrels_source(qrels_file, options) if qrels_file else {},
            partial(_read_top1000_run, run_file) if run_file in top1000_files else run_file,
            settings.relevance_level or (2 if qrels_file and _TREC_DL.match(qrels_file.name) else 1),
            settings.language,
            qrels_file if isinstance(qrels_file, Path) else None,
        )

    return {
        name: partial(read_split, name) for name in sorted({*queries_files, *qrels_files} - {""}) or ["test"]
    }


def read_corpus(directory: Path, options: TableOptions) -> Corpus | None:
    """None if no file is named like a corpus."""
    if not (files := _prefer_text_files(find_corpus_files(directory))):
        return None
    _check_shards(directory, files)
    return Corpus.from_tables(files, options)


def find_corpus_files(directory: Path) -> list[Path]:
    return _find_files(directory, r"^corpus\.jsonl") or _find_files(directory, CORPUS_PATTERN)


def has_corpus_and_queries(directory: Path) -> bool:
    return bool(_find_files(directory, CORPUS_PATTERN) and _find_files(directory, QUERIES_PATTERN))


def find_columnar_tables(directory: Path) -> dict[str, Shards]:
    """The Parquet or Arrow shards of each split, unless the directory has a file of queries."""
    if _find_files(directory, QUERIES_PATTERN) or not (files := list_columnar_files(directory)):
        return {}
    groups: dict[str, list[Path]] = {}
    for file in files:
        groups.setdefault(_find_path_split(directory, file), []).append(file)
    if "" in groups:
        groups = {find_split_name(directory.resolve().name) or "test": files}
    return {split: make_shards(directory, group) for split, group in groups.items()}


def find_split_name(name: str) -> str:
    """The split that a name mentions, if any: `dev.small` for `qrels.dev.small.tsv`."""
    return match[0] if (match := _SPLIT.search(name.lower())) else ""


def _check_shards(directory: Path, files: list[Path]) -> None:
    """A corpus is one file, one subdirectory, or numbered shards of one name."""
    names = sorted({file.relative_to(directory).parts[0] for file in files})
    if len(names) == 1:
        return
    if all(file.suffix.lower() in COLUMNAR_SUFFIXES for file in files):
        make_shards(directory, files)
        return
    matches = [_SHARD.fullmatch(name.lower().removesuffix(".gz")) for name in names]
    if not all(matches) or len({match.group(1, 2, "suffix") for match in matches if match}) > 1:
        raise ResiftError(
            f"{directory}: any of {', '.join(names)} could be the corpus. Move the others away or, to read "
            "them all, put them in one subdirectory named corpus."
        )
    log.info("The corpus is all of: %s.", ", ".join(names))


def _find_files(directory: Path, pattern: str) -> list[Path]:
    """The data files whose names match, and those in directories whose names do. `a` supersedes `a.gz`."""
    matches = [path for path in directory.iterdir() if re.search(pattern, path.name.lower())]
    files = {file for path in matches for file in (path.rglob("*") if path.is_dir() else [path])}
    return sorted(
        file
        for file in files
        if is_data_file(file)
        and not is_hidden(file, directory)
        and not (file.suffix == ".gz" and file.with_suffix("") in files)
    )


def is_data_file(path: Path) -> bool:
    suffix = get_suffix(path)
    return bool(
        (suffix in _TEXT_SUFFIXES or path.suffix.lower() in _BINARY_SUFFIXES or _SPLIT.fullmatch(suffix[1:]))
        and path.name != SETTINGS_FILE
        and not _METADATA_NAME.fullmatch(path.name)
        and path.is_file()
    )


def _prefer_text_files(files: list[Path]) -> list[Path]:
    """A workbook or a Parquet file beside a text file is usually the source that it was exported from."""
    text_files = [file for file in files if file.suffix.lower() not in _BINARY_SUFFIXES]
    if text_files and (others := [file for file in files if file not in text_files]):
        log.warning("%s is read, and %s is ignored.", text_files[0], others[0])
    return text_files or files


def find_files_by_split(directory: Path, pattern: str) -> dict[str, Path | Shards]:
    """The file or the shards of each split. The key of a file that names no split is empty."""
    groups: dict[str, list[Path]] = {}
    for file in _find_files(directory, pattern):
        groups.setdefault(_find_file_split(directory, file, pattern), []).append(file)
    return {split: _select_table(directory, _prefer_text_files(files)) for split, files in groups.items()}


def _find_file_split(directory: Path, file: Path, pattern: str) -> str:
    if file.parent == directory:
        return f"test20{year[1]}" if (year := _TREC_DL.match(file.name)) else find_split_name(file.name)
    if file.suffix.lower() not in COLUMNAR_SUFFIXES:
        return Path(file.name.removesuffix(".gz")).stem
    name = get_table_name(file)
    if name in ("", "data") or re.search(pattern, name):
        return find_split_name(str(file.relative_to(directory)))
    return name


def _find_path_split(directory: Path, file: Path) -> str:
    """The split that the file's name or else its directories mention. A partition is a column instead."""
    parts = [part for part in file.relative_to(directory).parts if "=" not in part]
    return next(filter(None, map(find_split_name, reversed(parts))), "")


def _select_table(directory: Path, files: list[Path]) -> Path | Shards:
    if all(file.suffix.lower() in COLUMNAR_SUFFIXES for file in files):
        return make_shards(directory, files)
    if len(files) > 1:
        raise ResiftError(
            f"{files[0]} and {files[1]} are for the same split. "
            "Move one away, or put train, dev or test in their names."
        )
    return files[0]


def read_settings(path: Path) -> Settings:
    values = read_json(path) if path.is_file() else {}
    known_keys = [field.name for field in fields(Settings)]
    if not isinstance(values, dict) or values.keys() - known_keys:
        raise ResiftError(
            f"{path} contains {values!r:.200}. Write an object with any of: {', '.join(known_keys)}."
        )
    values = {key: value for key, value in values.items() if value is not None}
    for key, value in values.items():
        is_integer = key in ("version", "relevance_level")
        if not isinstance(value, str) or (is_integer and not re.fullmatch(r"[1-9]\d*", value)):
            raise ResiftError(
                f"{path}: {key} is {value!r}. Write {'1, 2, ...' if is_integer else 'a string'}."
            )
        values[key] = int(value) if is_integer else value
    check_format_version(values.get("version", 1), Settings.version, path)
    return Settings(**values)


def _read_top1000_entries(path: Path) -> Iterator[Entry]:
    return ((row["pid"], row["passage"], location) for location, row in read_tsv(path, _TOP1000_COLUMNS))


def _read_top1000_run(path: Path) -> Run:
    """MS MARCO's top1000 files are unordered, so all scores tie."""
    return group_by_query((row["qid"], row["pid"], 0.0) for _, row in read_tsv(path, _TOP1000_COLUMNS))
