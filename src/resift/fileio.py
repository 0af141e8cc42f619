"""Atomic writes, and the reporting of storage limits."""

import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from resift.errors import ResiftError

_STORAGE_LIMIT_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def report_storage_limits(path: Path | None = None) -> Iterator[None]:
    """Raise `OSError` with a path when a write fails on a full disk, a quota or a file size limit.

    Libraries report these under many exception types and without a path, and a failed cleanup may follow.
    """
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        # A ResiftError already names the remedy, and may quote user text.
        while cause is not None and not isinstance(cause, ResiftError):
            for code in _STORAGE_LIMIT_CODES:
                if os.strerror(code) in str(cause):
                    filename = getattr(cause, "filename", None) or (path and str(path))
                    raise OSError(code, os.strerror(code), filename) from error
            cause = cause.__cause__ or cause.__context__
        raise


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory. It is renamed to `path` if the block succeeds."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with report_storage_limits(path):
            yield temporary_path
        temporary_path.replace(path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


@contextmanager
def replace_directory(path: Path) -> Iterator[Path]:
    """`atomic_write` for a directory. An existing one is moved aside, and deleted only after the rename."""
    with (
        tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as backup_directory,
        atomic_write(path) as temporary_path,
    ):
        yield temporary_path
        if path.exists():
            path.rename(Path(backup_directory, path.name))
