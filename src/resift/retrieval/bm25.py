"""A BM25 index and passage store on disk, kept in the cache."""

import os
import shutil
import zlib
from collections.abc import Iterable, Set
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import tantivy
from tantivy import Document, Occur, Query

from resift.cache import lock_cache_entry
from resift.errors import ResiftError
from resift.fileio import report_storage_limits
from resift.hashing import stable_hash
from resift.progress import track_progress
from resift.retrieval.analyzer import build_analyzers, prepare_text

_VERSION = 3
"""Increment it when the schema, the analyzer or a reader's output text changes."""
_CHECKSUM_FILE = "seal"
_WRITER_HEAP_BYTES = 400_000_000


class Bm25Index:
    """BM25 with k1 = 1.2 and b = 0.75, which tantivy fixes."""

    def __init__(self, directory: Path, language: str) -> None:
        index = tantivy.Index.open(str(directory))
        index.config_reader("manual")
        self._schema = index.schema
        self._searcher = index.searcher()
        self._language = language
        self._analyzers = build_analyzers(language)

    def search(self, text: str, depth: int) -> dict[str, float]:
        """The top `depth` passages that share a term with `text`, which is never parsed as query syntax.

        They are ordered by score and then by id, both descending, as trec_eval orders them.
        """
        query = self._build_query(text)
        # Fetch every tie of the last hit, so that the result does not depend on the segment layout.
        limit = min(depth, self._searcher.num_docs) + 16
        while len(hits := self._collect_hits(query, limit)) == limit and hits[-1][0] == hits[depth - 1][0]:
            limit *= 4
        min_score = hits[depth - 1][0] if len(hits) > depth else 0.0
        ranked = sorted(
            ((score, self._searcher.doc(address)["id"][0]) for score, address in hits if score >= min_score),
            reverse=True,
        )
        return {passage_id: score for score, passage_id in ranked[:depth]}

    def score(self, text: str, ids: Iterable[str]) -> dict[str, float]:
        """The BM25 score of each given passage, in input order. It is 0 if no term or no such id matches."""
        scores = dict.fromkeys(ids, 0.0)
        id_filter = Query.const_score_query(Query.term_set_query(self._schema, "id", list(scores)), 0.0)
        query = Query.boolean_query([(Occur.Must, id_filter), (Occur.Must, self._build_query(text))])
        hits = self._collect_hits(query, len(scores) + 1)
        return scores | {self._searcher.doc(address)["id"][0]: score for score, address in hits}

    def _build_query(self, text: str) -> Query:
        prepared_text = prepare_text(text, self._language)
        query = Query.boolean_query(
            [
                (Occur.Should, Query.term_query(self._schema, field, term, "freq"))
                for field, analyzer in self._analyzers.items()
                for term in analyzer.analyze(prepared_text)
            ]
        )
        return query if len(self._analyzers) == 1 else Query.boost_query(query, 1 / len(self._analyzers))

    def _collect_hits(self, query: Query, limit: int) -> list[tuple[float, tantivy.DocAddress]]:
        return self._searcher.search(query, limit, count=False).hits

    def passages(self, ids: Set[str]) -> dict[str, str]:
        """The texts of the ids that exist."""
        query = Query.term_set_query(self._schema, "id", list(ids))
        documents = (self._searcher.doc(address) for _, address in self._collect_hits(query, len(ids) + 1))
        return {
            document["id"][0]: document["text"][0].decode(errors="surrogatepass") for document in documents
        }


def open_index(
    passages: Iterable[tuple[str, str]], name: str, fingerprint: object, language: str
) -> Bm25Index:
    """The cached index of a corpus, built first if it is absent, stale or corrupt."""
    with lock_cache_entry("bm25", stable_hash(name, language)) as directory, report_storage_limits(directory):
        checksum_file = directory / _CHECKSUM_FILE
        if not checksum_file.is_file() or checksum_file.read_bytes() != _compute_checksum(
            directory, fingerprint
        ):
            _discard_index(directory)
            directory.mkdir(mode=0o700)  # The index contains the user's texts.
            try:
                if not _build_index(directory, passages, language):
                    raise ResiftError(f"{name} has no passages. Add some.")
                checksum_file.write_bytes(_compute_checksum(directory, fingerprint))
            except BaseException:
                _discard_index(directory)
                raise
        return Bm25Index(directory, language)


def _build_index(directory: Path, passages: Iterable[tuple[str, str]], language: str) -> int:
    """Return the number of indexed passages."""
    schema = tantivy.SchemaBuilder()
    schema.add_text_field("id", stored=True, tokenizer_name="raw", index_option="basic")
    analyzers = build_analyzers(language)
    for field in analyzers:
        schema.add_text_field(field, tokenizer_name=field, index_option="freq")
    schema.add_bytes_field("text", stored=True)
    index = tantivy.Index(schema.build(), str(directory))
    for field, analyzer in analyzers.items():
        index.register_tokenizer(field, analyzer)
    writer = index.writer(_WRITER_HEAP_BYTES)
    passage_count = 0
    try:
        for passage_id, text in track_progress(passages, "Indexing"):
            document = Document()
            document.add_text("id", passage_id)
            prepared_text = prepare_text(text, language)
            for field in analyzers:
                document.add_text(field, prepared_text)
            document.add_bytes("text", text.encode(errors="surrogatepass"))
            try:
                writer.add_document(document)
            except ValueError:
                writer.commit()  # Only this raises the error that stopped an indexing thread.
                raise
            passage_count += 1
        writer.commit()
    finally:
        writer.wait_merging_threads()
    return passage_count


def _discard_index(directory: Path) -> None:
    """tantivy's background threads may still create files in it. After a rename, they cannot."""
    with suppress(OSError):
        directory = directory.rename(directory.with_suffix(f".{os.getpid()}.discarded"))
    shutil.rmtree(directory, ignore_errors=True)


def _compute_checksum(directory: Path, fingerprint: object) -> bytes:
    """A hash of the versions, the corpus fingerprint and the index files.

    tantivy verifies no file on reading: a corrupt one gives wrong hits or a panic.
    """
    checksum = 0
    for path in sorted([*directory.glob("[!.]*.*"), *directory.glob(".managed.json")]):
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
    return stable_hash(_VERSION, version("tantivy"), fingerprint, checksum).encode()
