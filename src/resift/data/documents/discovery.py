"""Finding the document files under a directory."""

import os
import stat
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from resift.data.documents.parsers import FORMATS, UNSUPPORTED_SUFFIXES

_SUFFIXES = (*FORMATS, *UNSUPPORTED_SUFFIXES)
_EXCLUDED_PREFIXES = (".", "~$")
"""Hidden entries, and the lock files of Microsoft Office."""
_EXCLUDED_DIRECTORIES = ("node_modules", "site-packages", "__pycache__", "__MACOSX")
_EXCLUSION_MARKERS = ("pyvenv.cfg", "conda-meta", "model.safetensors", "tokenizer_config.json")
"""Entries that identify a Python environment, or a model, whose vocab.txt would match every query."""


class DocumentFiles(NamedTuple):
    """The keys are paths relative to `directory`, with forward slashes."""

    directory: Path
    statuses: dict[str, os.stat_result]
    problems: dict[str, str]
    """Why a file or a subdirectory cannot be read."""


def find_document_files(path: Path) -> DocumentFiles:
    """`path` is a directory, or one document.

    A symbolic link is followed only within the directory, so that no link can add a private file to an index
    or an export. Links are visited last, and a target that is already listed is not listed again.
    """
    if not path.is_dir():
        return DocumentFiles(path.parent.resolve(), {path.name: path.stat()}, {})
    files = DocumentFiles(path.resolve(), {}, {})
    visited_paths: set[str] = set()
    # Each item is a relative path, its location, and whether that is a link.
    pending = deque([("", str(files.directory), False)])
    while pending:
        name, location, is_link = pending.popleft()
        try:
            if is_link and not (location := _resolve_link(name, location, files)):
                continue
            if location in visited_paths:
                continue
            status = os.stat(location)  # noqa: PTH116  pathlib would triple the time of a scan.
            if stat.S_ISDIR(status.st_mode):
                for child in _list_children(name, location):
                    (pending.append if child[2] else pending.appendleft)(child)
            elif not has_document_suffix(name):
                continue
            elif stat.S_ISREG(status.st_mode):
                files.statuses[name] = status
            else:
                files.problems[name] = "not a regular file."
            visited_paths.add(location)
        except OSError as error:
            if not name:
                raise
            files.problems[name] = f"{error.strerror}."
    return files


def has_document_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _list_children(name: str, location: str) -> Iterator[tuple[str, str, bool]]:
    with os.scandir(location) as iterator:
        entries = {entry.name: entry for entry in iterator}
    if name and any(marker in entries for marker in _EXCLUSION_MARKERS):
        return
    for entry_name, entry in sorted(entries.items()):
        if entry_name.startswith(_EXCLUDED_PREFIXES) or entry_name in _EXCLUDED_DIRECTORIES:
            continue
        if has_document_suffix(entry_name) or entry.is_symlink() or entry.is_dir():
            yield f"{name}/{entry_name}" if name else entry_name, entry.path, entry.is_symlink()


def _resolve_link(name: str, location: str, files: DocumentFiles) -> str:
    """The target, or an empty string if the link is not followed."""
    link = Path(location)
    if not (has_document_suffix(name) or link.is_dir()):
        return ""
    target = link.resolve(strict=True)
    if target.is_relative_to(files.directory):
        return str(target)
    if not files.directory.is_relative_to(target):
        files.problems[name] = (
            "a symbolic link that leaves the directory is not followed. Copy its target here."
        )
    return ""
