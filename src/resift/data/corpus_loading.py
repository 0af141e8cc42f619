"""Loading the corpus of any source, which need not have queries."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast

from resift.data.collection import Collection
from resift.data.corpus import Corpus
from resift.data.documents.corpus import DocumentCorpus
from resift.data.documents.discovery import find_document_files, has_document_suffix
from resift.data.formats import detect_source_kind
from resift.data.options import ColumnNames, LabelMap, TableOptions
from resift.data.passages import read_passages
from resift.data.readers import directory, documents
from resift.data.readers.detect import Source, is_collection, open_source
from resift.data.tables.sources import TableData, list_columnar_files, split_sheet_path
from resift.errors import ResiftError
from resift.hashing import hash_file


def load_corpus(
    source: Source, columns: ColumnNames | None, encoding: str | None, label_map: LabelMap | None = None
) -> tuple[Corpus, str]:
    """The corpus and its language. `source` is a collection, documents, or a file of passages."""
    if isinstance(source, Collection):
        return source.corpus, source.language
    options = TableOptions.from_keywords(columns, label_map, encoding)
    if isinstance(source, Iterator):  # It is read twice.
        source = list(source)
    if not isinstance(source, str | Path):
        if is_collection(source, columns=columns):
            return _load_collection(source, options)
        passages = read_passages(cast("TableData", source), columns=columns)
        return Corpus.from_texts(None, dict(passages)), "en"
    source_path = Path(source).expanduser()
    path, _ = split_sheet_path(source_path)
    if path.is_dir():
        return _load_directory(path, columns, options)
    if path.is_file():
        if has_document_suffix(path.name):
            return DocumentCorpus(path, find_document_files(path), options.encoding), "en"
        if detect_source_kind(path) == "table" and not is_collection(
            source, columns=columns, encoding=encoding
        ):
            return _load_passages(source_path, [path], columns, options), "en"
    return _load_collection(source, options)


def _load_directory(path: Path, columns: ColumnNames | None, options: TableOptions) -> tuple[Corpus, str]:
    corpus: Corpus | None = documents.find_document_corpus(path, options)
    if corpus and not documents.has_queries(path):  # A collection.json here may be another tool's.
        return corpus, "en"
    if not corpus and documents.has_corpus_table(path):
        corpus = directory.read_corpus(path, options)
    if corpus:
        return corpus, directory.read_settings(path / directory.SETTINGS_FILE).language
    if not is_collection(path, columns=columns):  # Shards of one table without queries.
        return _load_passages(path, list_columnar_files(path), columns, options), "en"
    try:
        return _load_collection(path, options)
    except ResiftError:
        if documents.has_queries(path):
            raise
        # It is no collection, so even a README is a document.
        return DocumentCorpus(path, find_document_files(path), options.encoding), "en"


def _load_collection(source: Source, options: TableOptions) -> tuple[Corpus, str]:
    splits = open_source(source, options).splits
    split = (splits.get("test") or next(iter(splits.values())))()
    return split.corpus, split.language


def _load_passages(
    path: Path, files: list[Path], columns: ColumnNames | None, options: TableOptions
) -> Corpus:
    """`path` names a table of passages, which is stored in `files`."""
    settings = ["passages", str(sorted(options.columns.items())), options.encoding]
    return Corpus(
        str(path.absolute()),
        lambda: (
            (passage_id, text, str(path))
            for passage_id, text in read_passages(path, columns=columns, encoding=options.encoding)
        ),
        lambda: [*(hash_file(file).hex() for file in files), *settings],
    )
