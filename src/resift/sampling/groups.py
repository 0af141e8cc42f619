"""Training groups, and their JSON Lines file format."""

import json
import math
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resift.data.lines import open_text_output, read_numbered_lines
from resift.data.splits import normalize_text
from resift.errors import ResiftError

FORMAT_VERSION = 1


@dataclass(frozen=True, slots=True)
class Passage:
    id: str
    text: str
    teacher: float | None = None
    """The teacher's logit for this passage and its query."""


type PassagesByQuery = dict[str, list[Passage]]


@dataclass(frozen=True, slots=True)
class Group:
    """The unit of training: a query, one positive passage and its negatives."""

    query_id: str
    query: str
    positive: Passage
    negatives: tuple[Passage, ...]

    @property
    def passages(self) -> tuple[Passage, ...]:
        return (self.positive, *self.negatives)


def check_learnable(groups: Iterable[Group]) -> None:
    if not any(group.negatives for group in groups):
        raise ResiftError(
            "No group has a negative, so the model cannot be trained. "
            "Raise --negative-level, lower --skip-top, or use --negatives-from mixed."
        )


def deduplicate_passages(
    passages: Iterable[Passage], max_count: int | None = None, excluded_texts: Iterable[str] = ()
) -> list[Passage]:
    """The first passage with each normalized text that is neither blank nor excluded, up to `max_count`."""
    seen_texts = {"", *map(normalize_text, excluded_texts)}
    distinct: list[Passage] = []
    for passage in passages:
        if len(distinct) != max_count and (text := normalize_text(passage.text)) not in seen_texts:
            seen_texts.add(text)
            distinct.append(passage)
    return distinct


def write_groups(groups: Iterable[Group], path: Path) -> None:
    with open_text_output(path) as file:
        for group in groups:
            row = {
                "version": FORMAT_VERSION,
                "query_id": group.query_id,
                "query": group.query,
                "positive": _serialize_passage(group.positive),
                "negatives": [_serialize_passage(passage) for passage in group.negatives],
            }
            file.write(json.dumps(row) + "\n")


def is_groups_file(source: object) -> bool:
    """Whether `source` is the path of a file whose first line is a group."""
    if isinstance(source, str | Path) and (path := Path(source).expanduser()).is_file():
        with suppress(ValueError, StopIteration), closing(read_numbered_lines(path)) as lines:
            row = json.loads(next(lines)[1])
            return isinstance(row, dict) and "version" in row and isinstance(row.get("positive"), dict)
    return False


def read_groups(path: Path) -> list[Group]:
    interned_texts: dict[str, str] = {}  # Groups with the same passage share one string.
    groups = []
    for line_number, line in read_numbered_lines(path):
        try:
            groups.append(_parse_group(json.loads(line), interned_texts))
        except ValueError as error:
            raise ResiftError(f"{path}, line {line_number} is not a training group: {error}.") from None
    return groups


def _serialize_passage(passage: Passage) -> dict[str, Any]:
    logit_field = {} if passage.teacher is None else {"teacher": passage.teacher}
    return {"id": passage.id, "text": passage.text, **logit_field}


def _parse_group(row: object, interned_texts: dict[str, str]) -> Group:
    match row:
        case {"version": version} if str(version) != str(FORMAT_VERSION):
            raise ValueError(f"it has version {version!r}, expected {FORMAT_VERSION}. Upgrade resift")
        case {"query_id": query_id, "query": str(query), "positive": positive, "negatives": list(negatives)}:
            passages = [_parse_passage(fields, interned_texts) for fields in (positive, *negatives)]
            return Group(str(query_id), query, passages[0], tuple(passages[1:]))
    raise ValueError("it must have the keys query_id, query, positive and negatives")


def _parse_passage(fields: object, interned_texts: dict[str, str]) -> Passage:
    match fields:
        case {"id": str() | int() as passage_id, "text": str(text), **other_fields}:
            logit = other_fields.get("teacher")
            if logit is None or (isinstance(logit, int | float) and math.isfinite(logit)):
                return Passage(str(passage_id), interned_texts.setdefault(text, text), logit)
    raise ValueError(f"{fields!r:.80} must have an id and a text, and any teacher must be a finite number")
