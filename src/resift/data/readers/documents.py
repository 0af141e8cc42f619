"""Whether a directory's corpus is documents or tables. A `.txt` file can be either."""

import os
import re
from pathlib import Path

from resift.data.documents.corpus import DocumentCorpus
from resift.data.documents.discovery import DocumentFiles, find_document_files
from resift.data.options import TableOptions
from resift.data.readers.directory import CORPUS_PATTERN, QUERIES_PATTERN, find_corpus_files, is_data_file
from resift.errors import ResiftError

_BOILERPLATE_NAME = re.compile(r"(^|/)(readme|licen[cs]e)[^/]*$", re.IGNORECASE)
_DATA_NAME = re.compile(rf"({QUERIES_PATTERN}|qrels|^runs/).*\.txt$", re.IGNORECASE)
# JSON, TREC's SGML, an id and a tab, a header, or a line of judgments or of a run.
_TABLE_START = re.compile(
    rb'(\xef\xbb\xbf)?(\s*(\{\s*"|<DOC>|<top>)|\S[^\t\n]{0,99}\t|[\w"]+([,;|][\w"]+)+\r?\n|\S+ Q?0 \S+ -?\d)'
)


class MissingQueriesError(ResiftError):
    """A directory has documents but no queries, which is enough for a caller that needs only a corpus."""

    def __init__(self, directory: Path, corpus: DocumentCorpus) -> None:
        super().__init__(
            f"{directory} has documents but no queries file. Add queries.jsonl beside them, or use "
            "`resift search` for one query."
        )
        self.corpus = corpus

    def __reduce__(self) -> tuple[type[ResiftError], tuple[str]]:
        """Another process gets the message alone."""
        return ResiftError, (str(self),)


def find_document_corpus(directory: Path, options: TableOptions) -> DocumentCorpus | None:
    """None if the corpus is in tables, or if there is no document besides a README and a license.

    Beside a queries file, the corpus is the subdirectory that is named like one, if that exists.
    """
    root = directory
    table_files = []
    if has_queries(directory):
        if _list_matches(directory, "top1000"):  # MS MARCO's candidates, which include their texts.
            return None
        corpus_files = find_corpus_files(directory)
        # Reading one file of each suffix is enough to tell shards from prose.
        samples = {file.suffix: file for file in corpus_files if not _BOILERPLATE_NAME.search(file.name)}
        table_suffixes = {suffix for suffix, file in samples.items() if _is_table(file)}
        table_files = [file for file in corpus_files if file.suffix in table_suffixes]
        subdirectories = [path for path in _list_matches(directory, CORPUS_PATTERN) if path.is_dir()]
        if len(subdirectories) == 1:
            [root] = subdirectories
        if table_files and (root == directory or not all(file.is_relative_to(root) for file in table_files)):
            return None
    elif any(map(_is_table, _list_matches(directory, r"^corpus([^.]*\d)?\."))):
        return None
    files = find_document_files(root)
    for name in filter(_DATA_NAME.search, list(files.statuses)):
        if _is_table(root / name):
            del files.statuses[name]
    return (
        DocumentCorpus(root, files, options.encoding) if _count_documents(files) > len(table_files) else None
    )


def has_queries(directory: Path) -> bool:
    candidates = [*_list_matches(directory, QUERIES_PATTERN), *directory.glob("queries/**/*")]
    return any(map(_is_table, candidates))


def has_corpus_table(directory: Path) -> bool:
    return any(map(_is_table, _list_matches(directory, CORPUS_PATTERN)))


def _list_matches(directory: Path, pattern: str) -> list[Path]:
    expression = re.compile(pattern, re.IGNORECASE)
    return [directory / name for name in os.listdir(directory) if expression.search(name)]  # noqa: PTH208


def _count_documents(files: DocumentFiles) -> int:
    names = [name for name in files.statuses if not _BOILERPLATE_NAME.search(name)]
    text_names = [name for name in names if name.lower().endswith(".txt")]
    are_tables = bool(text_names) and all(_is_table(files.directory / name) for name in text_names[:5])
    return len(names) - len(text_names) * are_tables


def _is_table(path: Path) -> bool:
    if path.name.startswith(".") or not is_data_file(path):
        return False
    if path.suffix.lower() not in (".txt", ""):
        return True
    try:
        with path.open("rb") as file:
            return bool(_TABLE_START.match(file.read(1024)))
    except OSError:
        return False
