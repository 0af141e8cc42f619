"""Validation of a run or judgments that a program passes as {query id: {passage id: value}}."""

from collections.abc import Mapping
from itertools import starmap
from math import isfinite
from numbers import Real
from typing import Any

from resift.data.options import LabelMap
from resift.data.tables.cells import convert_value
from resift.errors import ResiftError


def validate_query_mapping(
    table: Any, name: str, label_map: LabelMap | None = None
) -> dict[str, dict[str, Any]]:
    """The mapping with strings as ids and finite numbers as values. It is copied only if it must change."""
    if not isinstance(table, Mapping) or not all(isinstance(row, Mapping) for row in table.values()):
        raise ResiftError(
            f"The {name} must be {{query id: {{passage id: number}}}}, a table or a path, got {table!r:.80}."
        )
    if isinstance(table, dict) and not label_map and all(starmap(_is_valid_query, table.items())):
        return table
    converted: dict[str, dict[str, Any]] = {}
    for query_key, row in table.items():
        values = converted.setdefault(_convert_id(query_key, name), {})
        for passage_key, value in row.items():
            grade = label_map.get(str(convert_value(value)).strip().casefold()) if label_map else None
            number = value if grade is None else grade
            if not (isinstance(number, Real) and isfinite(number)):
                problem = f"has {value!r:.80}. Use a finite number"
            elif values.setdefault(_convert_id(passage_key, name), number) != number:
                problem = "has another value under the same id as a string or a number. Keep one"
            else:
                continue
            raise ResiftError(f"In the {name}, query {query_key!r}, passage {passage_key!r} {problem}.")
    return converted


def _is_valid_query(query_id: object, row: Mapping[Any, Any]) -> bool:
    return (
        type(query_id) is str
        and set(map(type, row)) <= {str}
        and set(map(type, row.values())) <= {int, float}
        and all(map(isfinite, row.values()))
    )


def _convert_id(key: object, name: str) -> str:
    if type(text := convert_value(key)) is not str:
        raise ResiftError(f"In the {name}, {key!r:.80} is not a valid id. Use strings or integers as ids.")
    return text
