"""Remembering which snapshots in the hub cache are complete.

Asking the hub client takes a third of a second, nearly all of it to import the client.
"""

from contextlib import suppress
from pathlib import Path

lazy from huggingface_hub import constants

from resift.cache import get_cache_directory, get_cache_home, mark_entry_used
from resift.hashing import stable_hash


def find_verified_snapshot(name: str, revision: str | None) -> Path | None:
    """The directory that the hub cache holds for `revision`, if it has the files that were verified."""
    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    commit = revision or "main"
    with suppress(OSError, ValueError):
        if (reference := repository / "refs" / commit).is_file():
            commit = reference.read_text()
        if (snapshot := repository / "snapshots" / commit).is_dir() and snapshot.name == commit:
            marker = get_cache_home() / "snapshots" / _get_marker_name(snapshot)
            mark_entry_used(marker)
            return snapshot if marker.is_file() else None
    return None


def mark_snapshot_verified(snapshot: Path) -> None:
    with suppress(OSError):
        (get_cache_directory("snapshots") / _get_marker_name(snapshot)).touch()


def _get_marker_name(snapshot: Path) -> str:
    files = sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())
    return f"{stable_hash(snapshot, files)}.verified"
