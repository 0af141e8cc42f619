"""From labels to grades, including repeated pairs and click rates."""

from collections.abc import Mapping
from math import ceil
from typing import Any

from resift.data.columns import CLICK_WORDS, JUDGMENT_WORDS, ColumnMapping, has_word
from resift.data.records import Record
from resift.errors import ResiftError

MAX_GRADE = 1_000_000
"""trec_eval allocates a slot for every grade up to the highest."""
MAX_CLICK_GRADE = 4
"""The grade of the highest click rate of a query."""


def resolve_clicks(mapping: ColumnMapping) -> None:
    """Change the role `label` to `clicks` if the options or the column's name say that it holds clicks."""
    if "label" not in mapping:
        return
    [name] = mapping.roles["label"]
    if not (mapping.options.columns.get("clicks") or has_word(name, CLICK_WORDS)):
        return
    suspects = [other for other in mapping.unused if has_word(other, JUDGMENT_WORDS)]
    if suspects and not mapping.is_explicit("label"):
        raise mapping.make_error(
            f"{suspects[0]!r} or {name!r} could be the label",
            f"Choose one, as in --column label={suspects[0]}",
        )
    mapping.roles["clicks"] = mapping.roles.pop("label")


class QrelsBuilder:
    """Collects the labels of a table. A pair with two judgments is an error, but click logs repeat pairs."""

    def __init__(self) -> None:
        self._values: dict[str, dict[str, Any]] = {}
        self._has_rates = False

    def add_label(self, query_id: str, passage_id: str, value: float, record: Record) -> None:
        """`value` is the result of `record.get_label`, or the grade of a positive or a negative."""
        # Mined negatives are not judgments, so a positive overrides them.
        if "clicks" in record.fields or "positive" in record.fields:
            values = self._values.setdefault(query_id, {})
            values[passage_id] = max(value, values.get(passage_id, value))
            self._has_rates = self._has_rates or isinstance(value, float)
        else:
            add_judgment(self._values, query_id, passage_id, int(value), record.location)

    def build_qrels(self) -> dict[str, dict[str, int]]:
        if not self._has_rates:
            return self._values
        return {query_id: _grade_rates(rates) for query_id, rates in self._values.items()}


def _grade_rates(rates: dict[str, float]) -> dict[str, int]:
    """ceil(4 * rate / the query's highest rate), so that only a rate of 0 has the grade 0."""
    highest = max(rates.values())
    # Rounding keeps a quotient such as 3.0000000000000004 at its grade.
    return {
        passage_id: max(1, ceil(round(MAX_CLICK_GRADE * rate / highest, 5))) if rate > 0 else 0
        for passage_id, rate in rates.items()
    }


def add_judgment(
    qrels: dict[str, dict[str, int]], query_id: str, passage_id: str, grade: int, location: str
) -> None:
    """Add a judgment. Raise `ResiftError` if the pair already has another grade."""
    if (earlier := qrels.setdefault(query_id, {}).setdefault(passage_id, grade)) != grade:
        raise ResiftError(
            f"{location}: the pair has the label {grade}, and {earlier} earlier. Keep one or, if a table's "
            "labels are clicks, name their column with --column clicks=NAME."
        )


def convert_grades(judgments: Mapping[str, Mapping[str, float]]) -> dict[str, dict[str, int]]:
    """Python integers, as a file gives. JSON cannot encode those of NumPy, and CSV would show 1.0."""
    for query_id, grades in judgments.items():
        for passage_id, grade in grades.items():
            if grade != int(grade) or abs(grade) > MAX_GRADE:
                raise ResiftError(
                    f"Query {query_id!r}, passage {passage_id!r} has the grade {grade}. "
                    f"Use whole numbers, up to {MAX_GRADE:,}."
                )
    return {
        query_id: {passage_id: int(grade) for passage_id, grade in grades.items()}
        for query_id, grades in judgments.items()
    }
