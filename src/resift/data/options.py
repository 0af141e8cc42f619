"""The options for reading tables."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from resift.errors import ResiftError
from resift.progress import log

ROLES = (
    "query", "query_id", "passage", "passage_id", "title", "label", "rank", "score",
    "positive", "negative", "split", "clicks",
)  # fmt: skip

MULTI_COLUMN_ROLES = ("positive", "negative")

ColumnNames = Mapping[str, str | Sequence[str] | None]
"""For each role, the name of its column. None or "" means no column. `negative` accepts a list."""
LabelMap = Mapping[str, int]
"""The grade of each label that is not an integer. Case is ignored."""


@dataclass(frozen=True)
class TableOptions:
    """The validated `columns`, `label_map` and `encoding` keywords."""

    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    label_map: LabelMap = field(default_factory=dict)
    encoding: str = "utf-8"
    is_shared: bool = False
    """Whether `columns` is for several files, so that one of them may lack a named column."""
    spills_runs: bool = False
    """Whether a run in TREC's or MS MARCO's format is read into a `QueryStore`."""
    _logged_messages: set[tuple[str, str]] = field(default_factory=set, repr=False, compare=False)

    @classmethod
    def from_keywords(
        cls,
        columns: ColumnNames | None,
        label_map: LabelMap | None,
        encoding: str | None,
        *,
        is_shared: bool = False,
    ) -> Self:
        for keyword, value in (("columns", columns), ("label_map", label_map)):
            if not isinstance(value, Mapping | None):
                raise ResiftError(f"{keyword} must be a dict, got {value!r:.80}.")
        names = {role: _validate_names(role, names) for role, names in (columns or {}).items()}
        # Clicks are a kind of label.
        if names.get("clicks") and names.setdefault("label", names["clicks"]) != names["clicks"]:
            raise ResiftError("columns sets both label and clicks, but a table has one label. Give one.")
        return cls(
            names,
            _validate_label_map(label_map or {}),
            _validate_encoding(encoding or cls.encoding),
            is_shared,
        )

    def log_once(self, level: int, location: str, message: str) -> None:
        """Log `message` once per file. Numbered shards count as one file."""
        key = (re.sub(r"\d+", "", location), message)
        if key not in self._logged_messages:
            self._logged_messages.add(key)
            log.log(level, "%s: %s", location, message)

    def warn_once(self, location: str, message: str) -> None:
        self.log_once(logging.WARNING, location, message)


def _validate_names(role: str, value: str | Sequence[str] | None) -> tuple[str, ...]:
    if role not in ROLES:
        raise ResiftError(
            f"columns has the unknown role {role!r}. Use --column ROLE=NAME with one of: {', '.join(ROLES)}."
        )
    names = value if isinstance(value, list | tuple) else [value] if value not in (None, "") else []
    if not all(isinstance(name, str) for name in names) or (
        len(names) > 1 and role not in MULTI_COLUMN_ROLES
    ):
        raise ResiftError(f"columns[{role!r}] must be one column name, got {value!r:.80}.")
    return tuple(str(name) for name in names if name)


def _validate_label_map(label_map: LabelMap) -> dict[str, int]:
    grades: dict[str, int] = {}
    for label, grade in label_map.items():
        if not isinstance(grade, int):
            raise ResiftError(f"label_map[{label!r}] must be an integer grade, got {grade!r:.80}.")
        if grades.setdefault(str(label).strip().casefold(), int(grade)) != grade:
            raise ResiftError(f"label_map gives {label!r} two grades (case is ignored). Keep one.")
    return grades


def _validate_encoding(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except LookupError, TypeError, ValueError:
        raise ResiftError(
            f"encoding={encoding!r} is not a text encoding. Use a name such as utf-8, cp1252 or utf-16."
        ) from None
    return encoding
