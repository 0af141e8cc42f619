"""A collection's passages, which may be far larger than memory."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Self

from resift.data.columns import PASSAGE_SCHEMA
from resift.data.options import TableOptions
from resift.data.passages import Entry, deduplicate_entries, read_corpus_entries, validate_ids
from resift.data.tables.sources import check_shard_count, is_columnar_file
from resift.hashing import hash_file
from resift.progress import track_progress
lazy from resift.retrieval import bm25

_LOOKUP_BATCH_SIZE = 2000


@dataclass(eq=False)
class Corpus:
    """Iteration reads the passages, and yields each (id, text) once."""

    name: str
    """Identifies the source in messages and in the key of the cached index."""
    read_entries: Callable[[], Iterable[Entry]]
    compute_fingerprint: Callable[[], object]
    """Computes a value that changes when the passages do."""
    lookup: Callable[[Set[str]], dict[str, str]] | None = None
    """Fetches passages by id, if that is possible without a full scan."""
    _indexes: dict[str, bm25.Bm25Index] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_tables(cls, files: Sequence[Path], options: TableOptions) -> Self:
        # Studies store the fingerprint, so default options must add nothing to it.
        settings = [
            f"{role}={names}" for role, names in sorted(options.columns.items()) if role in PASSAGE_SCHEMA
        ]
        if options.encoding != TableOptions.encoding:
            settings.append(options.encoding)
        check_shard_count(filter(is_columnar_file, files))
        return cls.from_files(files, lambda file: read_corpus_entries(file, options), settings)

    @classmethod
    def from_files(
        cls, files: Sequence[Path], read_file: Callable[[Path], Iterable[Entry]], settings: Sequence[str] = ()
    ) -> Self:
        """`settings` are the options of `read_file` that affect its result."""
        return cls(
            name=str(files[0].absolute()) + (f" and {len(files) - 1} more files" if files[1:] else ""),
            read_entries=lambda: (entry for file in files for entry in read_file(file)),
            compute_fingerprint=lambda: [*(hash_file(file).hex() for file in files), *settings],
        )

    @classmethod
    def from_texts(cls, name: str | None, texts: Mapping[str, str]) -> Self:
        """Data in memory has no `name`, and gets one from its content so that it has its own index."""
        name = name or f"the table {_hash_texts(texts.items())[:12]}"
        return cls.from_stream(name, lambda: ((passage_id, text, name) for passage_id, text in texts.items()))

    @classmethod
    def from_stream(cls, name: str, read_entries: Callable[[], Iterable[Entry]]) -> Self:
        return cls(name, read_entries, lambda: _hash_texts(entry[:2] for entry in read_entries()))

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return deduplicate_entries(validate_ids(self.read_entries()))

    def find_texts(self, ids: Set[str]) -> dict[str, str]:
        """The texts of the ids that exist, by lookup or in one scan. It never builds an index."""
        return dict(deduplicate_entries(self.iterate_entries(ids)))

    def iterate_entries(self, ids: Set[str]) -> Iterator[Entry]:
        """`find_texts` as a stream, in which an id may repeat."""
        if self.lookup:
            for batch in batched(ids, _LOOKUP_BATCH_SIZE, strict=False):
                yield from ((key, text, self.name) for key, text in self.lookup(set(batch)).items())
        elif ids:
            entries = track_progress(self.read_entries(), "Reading passages")
            yield from (entry for entry in entries if entry[0] in ids)

    def open_index(self, language: str) -> bm25.Bm25Index:
        """Open the cached BM25 index, or build it. Later calls of `find_texts` read from it."""
        if language not in self._indexes:
            self._indexes[language] = bm25.open_index(self, self.name, self.compute_fingerprint(), language)
            self.lookup = self._indexes[language].passages
        return self._indexes[language]


def _hash_texts(texts: Iterable[tuple[str, str]]) -> str:
    digest = hashlib.sha256()
    for id_and_text in texts:
        digest.update(ascii(id_and_text).encode())
    return digest.hexdigest()
