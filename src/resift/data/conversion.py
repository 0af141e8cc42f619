"""Conversion of any collection to the BEIR layout."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

from resift.data.collection import Collection
from resift.data.corpus import Corpus
from resift.data.documents.corpus import DocumentCorpus
from resift.data.loading import parse_language, read_split
from resift.data.options import ColumnNames, LabelMap, TableOptions
from resift.data.passages import deduplicate_entries
from resift.data.readers.detect import Source, open_source
from resift.data.readers.directory import SETTINGS_FILE, Settings
from resift.data.readers.documents import MissingQueriesError
from resift.data.readers.webap import Negatives
from resift.data.tables.sources import split_sheet_path
from resift.data.trec import RunSource, write_run
from resift.data.trec_lines import BEIR_HEADER, format_qrels_line
from resift.errors import ResiftError
from resift.fileio import replace_directory
from resift.outputs import OutputKind, claim_output
from resift.progress import track_progress

_CANDIDATES_FILE = "runs/candidates.trec"


def convert(
    source: Source,
    output: str | Path,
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
    overwrite: bool = False,
) -> dict[str, int]:
    """Write every split, or only `split`, to a new or empty directory. The other options are those of `load`.

    `overwrite` allows replacing a collection that `convert` wrote. Returns the counts of passages, queries,
    judgments and candidates that were written. A directory of documents needs no queries.
    """
    output = Path(output).expanduser().resolve()
    candidates_file = split_sheet_path(candidates)[0] if isinstance(candidates, str | Path) else None
    options = TableOptions.from_keywords(
        columns, label_map, encoding, is_shared=not isinstance(candidates, Mapping | None)
    )
    try:
        opened = open_source(source, options, negatives, seed)
    except MissingQueriesError as error:
        if split or candidates is not None:
            raise
        settings = Settings(relevance_level=relevance_level, language=parse_language(language or "en"))
        return _convert_corpus(error.corpus, settings, output, overwrite)
    with claim_output(output, _COLLECTION, overwrite=overwrite, inputs=(opened.path, candidates_file)):
        names = [split] if split else list(opened.splits)
        if candidates is not None and len(names) > 1:
            raise ResiftError(f"--candidates applies to one split. Add --split {' or '.join(names)}.")
        splits = [read_split(opened, name, candidates, relevance_level, language) for name in names]
        if len({(split.corpus.name, split.relevance_level, split.language) for split in splits}) > 1:
            raise ResiftError(
                f"The splits of {opened.name} differ in corpus, relevance level or language. "
                f"Convert one at a time, with --split and one of: {', '.join(names)}."
            )
        with replace_directory(output) as temporary_path:
            return _write_collection(splits, temporary_path)


def _convert_corpus(
    corpus: DocumentCorpus, settings: Settings, output: Path, overwrite: bool
) -> dict[str, int]:
    with claim_output(output, _COLLECTION, overwrite=overwrite, inputs=[corpus.directory]):
        if lost_paths := sorted(output.glob("q*")):
            raise ResiftError(
                f"{lost_paths[0]} would be lost, as {corpus.directory} has no queries. Move it beside the "
                "documents, or name another output."
            )
        with replace_directory(output) as temporary_path:
            passage_count = _write_corpus(corpus, temporary_path)
            _write_settings(settings, temporary_path)
    return {"passages": passage_count, "queries": 0, "judgments": 0, "candidates": 0}


def _list_converted_entries(directory: Path) -> set[str]:
    """The names that `convert` writes. A subdirectory counts only if it contains nothing else."""
    patterns = {"qrels": "qrels/*.tsv", "queries": "queries/*.jsonl", "runs": _CANDIDATES_FILE}
    return {SETTINGS_FILE, "corpus.jsonl", "queries.jsonl"} | {
        name
        for name, pattern in patterns.items()
        if set(directory.glob(f"{name}/*")) == set(directory.glob(pattern))
    }


_COLLECTION = OutputKind(
    "collection",
    verify=lambda directory: (
        set(json.loads((directory / SETTINGS_FILE).read_bytes())) == set(asdict(Settings()))
    ),
    is_costly=True,
    is_directory=True,
    list_entries=_list_converted_entries,
)


def _write_collection(splits: list[Collection], directory: Path) -> dict[str, int]:
    (directory / "qrels").mkdir(parents=True)
    run = {query_id: hits for split in splits for query_id, hits in (split.candidates or {}).items()}
    settings = Settings(
        relevance_level=splits[0].relevance_level,
        language=splits[0].language,
        candidates=_CANDIDATES_FILE if run else None,
    )
    _write_settings(settings, directory)
    if run:
        write_run(run, directory / _CANDIDATES_FILE)
    for split in splits:
        _write_split(split, directory)
    queries = deduplicate_entries(
        (*query, f"{split.name}, split {split.split}") for split in splits for query in split.queries.items()
    )
    query_count = _write_texts(queries, directory / "queries.jsonl")
    return {
        "passages": _write_corpus(splits[0].corpus, directory),
        "queries": query_count,
        "judgments": sum(len(grades) for split in splits for grades in split.qrels.values()),
        "candidates": sum(map(len, run.values())),
    }


def _write_split(collection: Collection, directory: Path) -> None:
    """A split's judgments define its queries. A split without judgments gets its own queries file."""
    if not re.sub(r"[._-]", "", collection.split).isalnum():
        raise ResiftError(f"The split {collection.split!r} is not a valid file name. Use letters and digits.")
    if not collection.qrels:
        _write_texts(collection.queries.items(), directory / "queries" / f"{collection.split}.jsonl")
        return
    with (directory / "qrels" / f"{collection.split}.tsv").open("w", encoding="utf-8") as file:
        file.write("\t".join(BEIR_HEADER) + "\n")
        file.writelines(
            format_qrels_line(query_id, passage_id, grade)
            for query_id, grades in collection.qrels.items()
            for passage_id, grade in grades.items()
        )


def _write_settings(settings: Settings, directory: Path) -> None:
    (directory / SETTINGS_FILE).write_text(json.dumps(asdict(settings), indent=2) + "\n")


def _write_corpus(corpus: Corpus, directory: Path) -> int:
    rows: Iterable[Mapping[str, object]]
    if isinstance(corpus, DocumentCorpus):
        rows = (item.to_beir_row() for item in corpus.iterate_passages())
    else:
        rows = ({"_id": passage_id, "title": "", "text": text} for passage_id, text in corpus)
    return _write_rows(track_progress(rows, "Writing"), directory / "corpus.jsonl")


def _write_texts(texts: Iterable[tuple[str, str]], path: Path) -> int:
    return _write_rows(({"_id": text_id, "text": text} for text_id, text in texts), path)


def _write_rows(rows: Iterable[Mapping[str, object]], path: Path) -> int:
    path.parent.mkdir(exist_ok=True)
    row_count = 0
    # backslashreplace writes a lone surrogate as its JSON escape, so the text is stored unchanged.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
            row_count += 1
    return row_count
