"""The cache of a directory's passages. A file is parsed again only if its content has changed.

The cache is one file: each document's passages as compressed JSON, a JSON manifest, and a trailer with the
manifest's offset and a CRC-32 of all that precedes the trailer. It is replaced by a rename, so a mapping
of it is a snapshot that no other process can change.
"""

import hashlib
import json
import mmap
import os
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from resift.cache import lock_cache_entry
from resift.data.documents.discovery import DocumentFiles
from resift.data.documents.parsers import get_max_file_size, load_parser
from resift.data.documents.splitting import Passage, split_document
from resift.errors import ResiftError
from resift.fileio import atomic_write
from resift.hashing import stable_hash
from resift.progress import track_progress

_VERSION = 2
"""Increment it when the layout, a parser's output or the splitting changes."""
_FILE_NAME = "passages"
_TRAILER = struct.Struct("<QI")
_TIMESTAMP_RESOLUTION_NS = 2_000_000_000
"""That of FAT, the coarsest. Within it, a file can change again and keep its timestamps."""


class _Entry(NamedTuple):
    signature: str
    """The file's size, timestamps and inode. It is empty if they cannot show that the file is unchanged."""
    digest: str
    passage_count: int
    problem: str | None
    offset: int = 0
    size: int = 0


class PassageStore:
    def __init__(self, content: mmap.mmap | bytes, entries: dict[str, _Entry]) -> None:
        self._content = content
        self.entries = entries

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """An empty store if the file is absent or corrupt."""
        try:
            with path.open("rb") as file:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            manifest_offset, checksum = _TRAILER.unpack(content[-_TRAILER.size :])
            if zlib.crc32(memoryview(content)[: -_TRAILER.size]) != checksum:
                return cls(b"", {})
            manifest = json.loads(content[manifest_offset : -_TRAILER.size])
            return cls(content, {name: _Entry(*fields) for name, fields in manifest.items()})
        except OSError, ValueError, TypeError, AttributeError, struct.error:
            return cls(b"", {})

    def read_compressed(self, name: str) -> bytes:
        entry = self.entries[name]
        return self._content[entry.offset : entry.offset + entry.size]

    def read_passages(self, name: str) -> list[Passage]:
        return [Passage(*fields) for fields in json.loads(zlib.decompress(self.read_compressed(name)))]

    def compute_fingerprint(self) -> str:
        return stable_hash(_VERSION, {name: entry.digest for name, entry in self.entries.items()})


def open_store(files: DocumentFiles, key: str, encoding: str) -> tuple[PassageStore, dict[str, str]]:
    """The passages of the files as they are now, and why any file was not read in full.

    `key` identifies the set of files between calls.
    """
    with lock_cache_entry("documents", stable_hash(_VERSION, key, encoding)) as directory:
        path = directory / _FILE_NAME
        store = PassageStore.from_file(path)
        updater = _Updater(files, store, encoding)
        if updater.changed_names or store.entries.keys() - files.statuses.keys():
            directory.mkdir(mode=0o700, exist_ok=True)
            path.touch()  # It marks the directory as a cache entry, even if this process is killed.
            _write_store(path, updater.iterate_entries())
            store = PassageStore.from_file(path)
    problems = {name: entry.problem for name, entry in store.entries.items() if entry.problem}
    return store, dict(sorted((problems | updater.problems).items()))


class _Updater:
    """Compares the files with a store. Problems that do not follow from a file's content are not stored."""

    def __init__(self, files: DocumentFiles, store: PassageStore, encoding: str) -> None:
        self._files = files
        self._store = store
        self._encoding = encoding
        self._start_time_ns = time.time_ns()
        self._suffix_problems: dict[str, str | None] = {}
        self.problems = dict(files.problems)
        self.changed_names: set[str] = set()
        for name, status in files.statuses.items():
            entry = store.entries.get(name)
            if entry and entry.signature == _make_signature(status):
                continue
            # A stored file that became unreadable is a change too: its passages must be removed.
            if self._check_file(name, status) or entry:
                self.changed_names.add(name)

    def _check_file(self, name: str, status: os.stat_result) -> bool:
        """Record a problem, and return False, if the file is unreadable whatever its content."""
        suffix = PurePosixPath(name).suffix.lower()
        if suffix not in self._suffix_problems:
            self._suffix_problems[suffix] = _find_suffix_problem(suffix)
        if problem := self._suffix_problems[suffix]:
            self.problems[name] = problem
        elif status.st_size > (max_size := get_max_file_size(suffix)):
            self.problems[name] = f"larger than the limit of {max_size // 10**6} MB. Split it."
        elif not os.access(self._files.directory / name, os.R_OK):
            self.problems[name] = "no read permission."
        return name not in self.problems

    def iterate_entries(self) -> Iterator[tuple[str, _Entry, bytes]]:
        for name in track_progress(sorted(self._files.statuses), "Reading documents"):
            if name in self.problems:
                continue
            if name not in self.changed_names:
                yield name, self._store.entries[name], self._store.read_compressed(name)
                continue
            try:
                content = (self._files.directory / name).read_bytes()
            except OSError as error:
                self.problems[name] = f"{error.strerror}."
            else:
                yield name, *self._update_entry(name, content)

    def _update_entry(self, name: str, content: bytes) -> tuple[_Entry, bytes]:
        status = self._files.statuses[name]
        is_recent = any(
            abs(self._start_time_ns - timestamp) < _TIMESTAMP_RESOLUTION_NS
            for timestamp in (status.st_mtime_ns, status.st_ctime_ns)
        )
        signature = "" if is_recent else _make_signature(status)
        digest = hashlib.sha256(content).hexdigest()[:32]
        if (entry := self._store.entries.get(name)) and entry.digest == digest:
            return entry._replace(signature=signature), self._store.read_compressed(name)
        passages, problem = self._parse_file(PurePosixPath(name), content)
        return _Entry(signature, digest, len(passages), problem), zlib.compress(
            json.dumps(passages).encode(), 1
        )

    def _parse_file(self, path: PurePosixPath, content: bytes) -> tuple[list[Passage], str | None]:
        try:
            document = load_parser(path.suffix.lower())(content, self._encoding)
            return list(split_document(document, path.stem)), document.problem
        except ResiftError as error:
            return [], str(error)
        except MemoryError:
            raise
        except Exception as error:  # A library's failure on one malformed file must not stop the others.
            return [], f"the parser failed with {error!r:.200}. Export the file again."


def _find_suffix_problem(suffix: str) -> str | None:
    try:
        load_parser(suffix)
    except ResiftError as error:
        return str(error)
    return None


def _make_signature(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _write_store(path: Path, items: Iterable[tuple[str, _Entry, bytes]]) -> None:
    manifest = {}
    checksum = 0
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        for name, entry, compressed in items:
            manifest[name] = entry._replace(offset=file.tell(), size=len(compressed))
            file.write(compressed)
            checksum = zlib.crc32(compressed, checksum)
        encoded_manifest = json.dumps(manifest).encode()
        file.write(encoded_manifest + _TRAILER.pack(file.tell(), zlib.crc32(encoded_manifest, checksum)))
