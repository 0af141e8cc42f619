"""The cache: its directories, their permissions, and the listing and removal of entries.

An entry is `CACHE_HOME/KIND/KEY`, with 32 hexadecimal digits as KEY. A process that writes an entry holds
the lock `KEY.lock` beside it, and an entry is removed only under that lock.
"""

import atexit
import functools
import math
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
lazy from filelock import FileLock, Timeout

_RETENTION_DAYS = 30
_PRIVATE_MODE = 0o700
_TEMPORARY_MARKER = ".resift"
_ENTRY_NAME = re.compile(r"(\.[0-9a-f]{8}\.)?(?P<key>[0-9a-f]{32})(?P<suffix>\.npz|\.kernel|\.verified)?")


@dataclass(frozen=True)
class CacheKind:
    retention_days: float
    """An entry is evicted after this many days without use. With 0, as soon as it is unlocked."""
    markers: tuple[str, ...] = ()
    """A directory is an entry only if it contains one of these names. Without any, entries are files."""
    private: bool = True
    """False only where entries contain no user text, so that one user can prepare them for another."""


CACHE_KINDS = {
    "bm25": CacheKind(_RETENTION_DAYS, (".managed.json",)),
    "documents": CacheKind(_RETENTION_DAYS, ("passages",)),
    "precision": CacheKind(math.inf, private=False),
    "kernels": CacheKind(_RETENTION_DAYS, private=False),
    "weights": CacheKind(_RETENTION_DAYS),
    "snapshots": CacheKind(_RETENTION_DAYS, private=False),
    "assets": CacheKind(0, (_TEMPORARY_MARKER,)),
    "trials": CacheKind(0, (_TEMPORARY_MARKER, "initial", "teacher.scores", "state.safetensors")),
    # Where the workers of 0.1.0 stored their assets.
    "parcels": CacheKind(0, ("config.json", "exams.json")),
}


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    lock_path: Path
    last_use: float
    """A Unix timestamp."""

    def compute_size(self) -> int:
        """In bytes. Files that another process removes meanwhile are not counted."""
        size = 0
        for path in self.path.rglob("*") if self.path.is_dir() else [self.path]:
            with suppress(OSError):
                size += path.lstat().st_size if path.is_file() else 0
        return size

    def try_remove(self) -> bool:
        """Return False, and leave the entry, if its lock is held."""
        try:
            with FileLock(self.lock_path, blocking=False):
                if self.path.is_dir():
                    shutil.rmtree(self.path)
                self.path.unlink(missing_ok=True)
                _remove_lock_file(self.lock_path)
        except Timeout:
            return False
        return True


def get_cache_home() -> Path:
    return Path(os.environ.get("RESIFT_CACHE") or platformdirs.user_cache_dir("resift"))


def get_cache_directory(kind: str) -> Path:
    """Create the directory of `kind`, with mode 700 unless it is declared public, and evict expired entries.

    Return a temporary directory if it is read-only, or is private and belongs to another user.
    """
    evict_expired_entries()
    directory = get_cache_home() / kind
    try:
        if kind in CACHE_KINDS and not CACHE_KINDS[kind].private:
            directory.mkdir(parents=True, exist_ok=True)
        else:
            directory.mkdir(_PRIVATE_MODE, parents=True, exist_ok=True)
            directory.chmod(_PRIVATE_MODE)
    except OSError:
        return _create_fallback_directory(kind)
    return directory if os.access(directory, os.W_OK) else _create_fallback_directory(kind)


@contextmanager
def lock_cache_entry(kind: str, key: str) -> Iterator[Path]:
    """Yield the path of an entry, which need not exist, under its lock. This counts as a use of it."""
    path = get_cache_directory(kind) / key
    with FileLock(path.with_suffix(".lock"), thread_local=False):
        yield path
        mark_entry_used(path)


@contextmanager
def create_temporary_entry(kind: str) -> Iterator[Path]:
    """Yield a new private directory that is removed on exit or, if this process is killed, by eviction."""
    with lock_cache_entry(kind, uuid.uuid4().hex) as directory:
        try:
            directory.mkdir()
            (directory / _TEMPORARY_MARKER).touch()
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            _remove_lock_file(directory.with_suffix(".lock"))


def mark_entry_used(path: Path) -> None:
    """Restart the retention period of an entry, unless it is absent or read-only."""
    with suppress(OSError):
        os.utime(path)


def list_entries(kind: str) -> list[CacheEntry]:
    """Only what resift wrote: `RESIFT_CACHE` may name a directory that has other content."""
    markers = CACHE_KINDS[kind].markers
    entries = []
    for path in sorted((get_cache_home() / kind).glob("*")):
        if not (match := _ENTRY_NAME.fullmatch(path.name)) or path.is_symlink():
            continue
        if any((path / name).exists() for name in markers) if markers else match["suffix"] and path.is_file():
            with suppress(FileNotFoundError):  # Another process has removed it.
                entries.append(CacheEntry(path, path.with_name(f"{match['key']}.lock"), path.stat().st_mtime))
    return entries


def evict_expired_entries() -> None:
    """Remove the unlocked entries that have been unused for their kind's retention period.

    The age of a public entry is measured from the last use of its kind, so that the kernels in an idle
    container image remain. Private directories that 0.1.0 created with mode 755 get mode 700.
    """
    for name, kind in CACHE_KINDS.items():
        entries = list_entries(name)
        now = time.time() if kind.private else max((entry.last_use for entry in entries), default=0)
        for entry in entries:
            with suppress(OSError):  # The cache is read-only, or another process has removed the entry.
                if kind.private:
                    entry.path.parent.chmod(_PRIVATE_MODE)
                if entry.last_use <= now - kind.retention_days * 86_400:
                    entry.try_remove()


def _remove_lock_file(path: Path) -> None:
    """The caller holds the lock. filelock makes a process that waits on the removed file open it again."""
    with suppress(OSError):  # Windows cannot remove an open file.
        path.unlink()


@functools.cache
def _create_fallback_directory(kind: str) -> Path:
    directory = tempfile.mkdtemp(prefix=f"resift-{kind}-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)
