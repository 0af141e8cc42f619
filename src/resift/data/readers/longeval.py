"""LongEval Web: whole pages in TREC text format. LongEval Sci is read as an ordinary directory."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from resift.data.collection import Split, Splits
from resift.data.corpus import Corpus
from resift.data.lines import read_numbered_lines
from resift.data.options import TableOptions
from resift.data.passages import Entry, read_queries
from resift.data.trec import read_qrels
from resift.errors import ResiftError

_QRELS_NAMES_2023 = {"heldout": "heldout-test", "test07": "a-short-july", "test09": "b-long-september"}


def read_longeval_2025(root: Path) -> Splits:
    """Each monthly snapshot is a split with its own corpus."""
    splits: Splits = {}
    for corpus_directory in sorted(root.glob("Trec/*_*")):
        month, _, language = corpus_directory.name.rpartition("_")
        splits[month] = partial(
            _read_split,
            corpus_directory,
            queries_file=root / "queries" / f"{month}_queries.txt",
            qrels_file=root / "qrels" / corpus_directory.name / "qrels_processed.txt",
            language=language,
            id_prefix="doc",  # The judgments write doc16961 as 16961.
        )
    return splits


def read_longeval_2023(root: Path) -> Splits:
    """`root` is one language's directory. Each queries file is a split."""
    return {
        file.stem: partial(
            _read_split,
            root / "Documents" / "Trec",
            queries_file=file,
            qrels_file=root / "Qrels" / f"{_QRELS_NAMES_2023.get(file.stem, file.stem)}.txt",
            language="en" if root.resolve().name == "English" else "fr",
        )
        for file in sorted(root.glob("Queries/*.tsv"))
    }


def _read_split(
    corpus_directory: Path, *, queries_file: Path, qrels_file: Path, language: str, id_prefix: str = ""
) -> Split:
    if not (files := sorted(file for file in corpus_directory.glob("[!.]*") if file.is_file())):
        raise ResiftError(f"{corpus_directory} contains no files. Unpack the pages there.")
    return Split(
        Corpus.from_files(files, partial(_read_pages, id_prefix=id_prefix)),
        read_queries(queries_file, TableOptions()),
        read_qrels(qrels_file) if qrels_file.is_file() else {},
        language=language,
        qrels_file=qrels_file,
    )


def _read_pages(path: Path, id_prefix: str) -> Iterator[Entry]:
    """TREC text is not XML: a page may contain a bare `<` or `&`."""
    page_lines: list[str] = []
    start_line = 0
    for number, line in read_numbered_lines(path):
        start_line = start_line if page_lines else number
        page_lines.append(line)
        if line.strip() == "</DOC>":
            page = "\n".join(page_lines)
            ids = re.findall(r"^\s*<DOCNO>\s*(\S+?)\s*</DOCNO>", page, re.MULTILINE)
            if len(ids) != 1 or not (body := re.search(r"<TEXT>(.*)</TEXT>", page, re.DOTALL)):
                break
            yield ids[0].removeprefix(id_prefix), body[1].strip(), f"{path}, line {start_line}"
            page_lines = []
    if page_lines:
        raise ResiftError(
            f"{path}, line {start_line}: the page needs one <DOCNO>, a <TEXT> and a closing </DOC>. "
            "Repair it, or unpack the file again."
        )
