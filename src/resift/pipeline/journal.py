"""The journal of a scoring job: one JSON line for each scored query, from which a killed job resumes."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from resift.data.query_store import QueryStore
from resift.fileio import report_storage_limits
from resift.outputs import OutputKind, check_output

_VERSION = 2
"""Version 1, which 0.1.0 wrote, has the same fields. Its logits are wrong for some models."""
_HEX_DIGIT = rb"[0-9a-f]"
_ENTRY_START = b'{"version": 0, "key": "' + b"0" * 32 + b'", "scored": {"logits": {'


@dataclass(frozen=True)
class TaskScores:
    """A task's logits by passage id, its number of truncated pairs, and its fraction of the time.

    The fields are JSON keys.
    """

    logits: dict[str, float]
    truncated: int
    seconds: float
    spans: dict[str, list[int]] = field(default_factory=dict)
    """The character range of the best window, for each passage of which that is only a part."""


class Entry(NamedTuple):
    scores: TaskScores
    needs_check: bool
    """Whether an earlier release wrote it, so that the same model and settings may now give other logits."""


def append_entries(path: Path, entries: Iterable[tuple[str, TaskScores]]) -> None:
    # The newline comes first, to end a line that a kill truncated.
    lines = [
        "\n" + json.dumps({"version": _VERSION, "key": key, "scored": vars(scores)})
        for key, scores in entries
    ]
    with report_storage_limits(path), path.open("a", encoding="utf-8") as file:
        file.write("".join(lines))


def read_entries(path: Path) -> Mapping[str, Entry]:
    """The last entry of each key. A damaged entry is skipped, so its task is scored again."""
    with path.open("rb") as file:
        return QueryStore(filter(None, map(_parse_entry, file)))


def _parse_entry(line: bytes) -> tuple[str, Entry] | None:
    try:
        entry = json.loads(line)
        scored = entry["scored"]
        scores = TaskScores(scored["logits"], scored["truncated"], scored["seconds"], scored.get("spans", {}))
        return entry["key"], Entry(scores, entry["version"] != _VERSION)
    except ValueError, KeyError, TypeError:
        return None


def _is_journal(path: Path) -> bool:
    """Whether the file has a whole entry, or else only truncated ones."""
    with path.open("rb") as file:
        if any(map(_parse_entry, file)):
            return True
        file.seek(0)
        return all(_is_entry_prefix(line.rstrip()) for line in file)


def _is_entry_prefix(line: bytes) -> bool:
    """Compares the fixed start of an entry, with the digits of its version and key masked."""
    prefix = line[: len(_ENTRY_START)]
    return re.sub(_HEX_DIGIT, b"0", _ENTRY_START).startswith(re.sub(_HEX_DIGIT, b"0", prefix))


_JOURNAL = OutputKind("scoring journal", _is_journal)


def claim_journal(output: str | Path, *, overwrite: bool = False, inputs: Iterable[Path | None] = ()) -> Path:
    """The journal's path for `output`, which the caller has locked. `overwrite` removes a foreign file."""
    path = Path(f"{output}.partial")
    check_output(path, _JOURNAL, overwrite=overwrite, inputs=inputs)
    if not _JOURNAL.matches(path):
        path.unlink(missing_ok=True)
    return path
