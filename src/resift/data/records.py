"""A table row keyed by role, and the parsing of its ids, texts, grades and scores."""

import re
from dataclasses import dataclass
from math import inf, isfinite
from typing import Any

from resift.data.options import LabelMap
from resift.data.tables.cells import InvalidCell, RoundedNumber
from resift.errors import ResiftError

_BOOLEAN_GRADES = {"true": 1, "yes": 1, "false": 0, "no": 0}
# Not 1,234, whose comma may separate thousands.
_DECIMAL_COMMA = re.compile(r"\s*[-+]?(?![1-9]\d{0,2},\d{3}\s*$)\d+,\d+([eE][-+]?\d+)?\s*")


@dataclass(slots=True)
class Record:
    """One row. Its methods raise `ResiftError` with `location` for a malformed field."""

    location: str
    """The file and line, for messages."""
    fields: dict[str, Any]

    def get_text(self, role: str) -> str:
        """The field as a string. An absent or null field is empty."""
        value = self.fields.get(role)
        if isinstance(value, str):
            return value
        if value is None:
            return ""
        if isinstance(value, bool) and role in ("label", "clicks"):
            return str(value)
        problem = (
            value.problem if isinstance(value, InvalidCell) else f"{value!r:.80}. Write it as one string"
        )
        raise ResiftError(f"{self.location}: the {role} is {problem}.")

    def get_id(self, role: str) -> str:
        """The field without surrounding whitespace. It may be empty."""
        if type(text := self.fields.get(role)) is str:
            return text.strip()
        if type(text := self.get_text(role)) is RoundedNumber:
            raise ResiftError(
                f"{self.location}: the {role} is the floating-point number {text}, which may have lost "
                "digits. Export the column again as text."
            )
        return text.strip()

    def get_required(self, role: str) -> str:
        """`get_id`, for a field that must not be blank."""
        if not (text := self.get_id(role)):
            raise ResiftError(f"{self.location}: the {role} is empty. Fill it in, or remove the row.")
        return text

    def get_passage(self) -> str:
        """The passage, preceded by its title if it has one."""
        text = self.get_text("passage")
        return prepend_title(self.get_text("title"), text) if self.fields.get("title") else text

    def get_label(self, label_map: LabelMap) -> float | None:
        """An integer grade, or a click rate as a float. None, for a blank field, means unjudged."""
        role = "clicks" if "clicks" in self.fields else "label"
        text = self.get_text(role)
        if (grade := parse_grade(text, label_map)) is not None or not (text := text.strip()):
            return grade
        number = parse_number(text.removesuffix("%"))
        is_rate = number is not None and 0 <= number < inf
        if number is not None and is_rate and role == "clicks":
            return number / 100 if text.endswith("%") else number
        raise ResiftError(
            f"{self.location}: the label is {text!r:.80}. Write an integer, map it to a grade with "
            "--label-map LABEL=GRADE, or name another column with --column label=NAME."
            + (" For click rates, use --column clicks=NAME." if is_rate else "")
        )

    def get_score(self) -> float:
        """The `score` field or else the negated `rank`, so that higher is better. 0 if there is neither."""
        role = "score" if "score" in self.fields else "rank"
        if role not in self.fields:
            return 0.0
        text = self.get_text(role)
        if (number := parse_number(text)) is None or not isfinite(number):
            raise ResiftError(
                f"{self.location}: the {role} is {text!r:.80}. Write a finite number with a decimal point, "
                f"or ignore the column with --column {role}="
            )
        return number if role == "score" else -number


def parse_number(text: str) -> float | None:
    """A float, or None. A decimal comma is accepted wherever it cannot separate thousands."""
    try:
        return float(text.replace(",", ".") if "," in text and _DECIMAL_COMMA.fullmatch(text) else text)
    except ValueError:
        return None


def parse_grade(text: str, label_map: LabelMap) -> int | None:
    """The grade of a label that is in `label_map`, an integer or a Boolean. Otherwise None."""
    text = text.strip().casefold()
    if text in label_map:
        return label_map[text]
    if len(text) == 1 and text.isdecimal():
        return int(text)
    number = parse_number(text)
    return int(number) if number is not None and number.is_integer() else _BOOLEAN_GRADES.get(text)


def prepend_title(title: str, text: str) -> str:
    return f"{title} {text}".strip() if title else text
