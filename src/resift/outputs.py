"""The rule for what an output may replace.

| The path contains | Default | With `overwrite` |
|---|---|---|
| Nothing, an empty file or an empty directory | written | written |
| resift's output of the same kind, cheap to recreate | replaced | replaced |
| resift's output of the same kind, costly to recreate | refused | replaced |
| Any other file | refused | replaced |
| An input, or a directory with files that resift did not write | refused | refused |
"""

import csv
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

lazy from filelock import FileLock, Timeout

from resift.errors import ResiftError

_PARSE_ERRORS = (ValueError, LookupError, TypeError, OSError, RecursionError, csv.Error)


@dataclass(frozen=True)
class OutputKind:
    """A kind of output, and how to recognize one that resift wrote."""

    name: str
    """A noun for messages, such as "run"."""
    verify: Callable[[Path], bool]
    """Parses a non-empty path, and returns whether resift wrote it. A parse error counts as False."""
    is_costly: bool = False
    is_directory: bool = False
    list_entries: Callable[[Path], Container[str]] | None = None
    """The names that resift wrote in a verified directory. Required if replacing deletes the directory."""

    def matches(self, path: Path) -> bool:
        try:
            return self.verify(path)
        except _PARSE_ERRORS:
            return False


def check_output(
    path: Path, kind: OutputKind, *, overwrite: bool = False, inputs: Iterable[Path | None] = ()
) -> None:
    """Raise `ResiftError` unless `path` may be written. Nothing is created.

    `inputs` are the files and directories that the job reads; None is skipped. Within an input directory,
    only an existing output of this kind can be replaced.
    """
    if path.exists() and not (path.is_dir() if kind.is_directory else path.is_file()):
        expected = "directory" if kind.is_directory else "regular file"
        raise ResiftError(f"{path} is not a {expected}. Name a {expected} for the {kind.name}.")
    input_paths = [input_path for input_path in inputs if input_path]
    for input_path in input_paths:
        if input_path.resolve().is_relative_to(path.resolve()):
            raise ResiftError(f"{path} is or contains the input {input_path}. Name another output.")
    if not path.exists() or not (any(path.iterdir()) if kind.is_directory else path.stat().st_size):
        return
    if kind.matches(path):
        _check_existing_output(path, kind, overwrite)
    else:
        _check_foreign_path(path, kind, overwrite, input_paths)


def _check_existing_output(path: Path, kind: OutputKind, overwrite: bool) -> None:
    if kind.list_entries:
        own_names = kind.list_entries(path)
        for entry in sorted(path.iterdir()):
            if entry.name not in own_names:
                raise ResiftError(
                    f"{entry} is not part of the {kind.name}, and would be lost. "
                    "Move it, or name another output."
                )
    if kind.is_costly and not overwrite:
        raise ResiftError(f"{path} holds a {kind.name}. Name another output, or add --overwrite.")


def _check_foreign_path(path: Path, kind: OutputKind, overwrite: bool, input_paths: list[Path]) -> None:
    if kind.is_directory:
        raise ResiftError(
            f"{path} is not empty and is not a {kind.name} that resift wrote, so its files would be lost. "
            "Name another output, or remove it."
        )
    # The second location catches a symbolic link in an input directory to a file outside it.
    locations = (path.resolve(), path.parent.resolve() / path.name)
    for input_path in input_paths:
        if any(location.is_relative_to(input_path.resolve()) for location in locations):
            raise ResiftError(
                f"{path} is part of the input {input_path}, and would be lost. Name another output."
            )
    if not overwrite:
        raise ResiftError(
            f"{path} is not a {kind.name} that resift wrote, and would be lost. "
            "Name another output, or add --overwrite."
        )


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Lock `path` for this process, or raise `ResiftError` if it is locked or its directory is not writable.

    The lock file is beside `path`, and is removed on exit. One left by a killed process blocks nothing.
    """
    resolved_path = path.resolve()
    lock_path = resolved_path.parent / f".{resolved_path.name}.resift-lock"
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise ResiftError(f"Another process is writing {path}. Wait, or name another output.") from None
    except OSError as error:
        raise ResiftError(f"Cannot write {path}: {error.strerror}. Name another output.") from None
    with lock:
        try:
            yield
        finally:
            # Unlinking before the release is safe: filelock rejects a lock on an unlinked inode.
            with suppress(OSError):
                lock_path.unlink()


@contextmanager
def claim_output(
    path: Path, kind: OutputKind, *, overwrite: bool = False, inputs: Iterable[Path | None] = ()
) -> Iterator[None]:
    """`lock_output`, then `check_output`. Enter it before the work, and write `path` inside it."""
    with lock_output(path):
        check_output(path, kind, overwrite=overwrite, inputs=inputs)
        yield
