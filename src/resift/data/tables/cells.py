"""Conversion of typed values to cells: the text that a CSV file of the same data would contain."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

MAX_NESTING_DEPTH = 64
"""Maximum number of nested lists and objects in a JSON value or a cell."""

_MAX_EXACT_NUMBER = 1e15  # Excel keeps 15 significant digits, and float64 nearly 16.


@dataclass(frozen=True)
class InvalidCell:
    """A value that has no text. It is an error only in a column that has a role."""

    problem: str
    """What the value is, and the remedy. It completes "the ROLE is"."""


class RoundedNumber(str):
    """The text of a float whose last integer digits may have been lost. It is not valid as an id."""

    __slots__ = ()


def convert_value(value: Any, depth: int = 0) -> Any:
    """A string, None for a missing value, an `InvalidCell`, or a list or dict of those."""
    if value is None or type(value) is str:
        return value
    match value:
        case float():
            return format_float(float(value))
        case Enum():
            return convert_value(value.value, depth)
        case str() | int() | UUID() | PurePath() | datetime.time() | datetime.timedelta():
            return str(value)
        case Decimal():
            return None if value.is_nan() else str(int(value) if _is_integer(value) else value)
        case _ if type(value).__name__ in ("NAType", "NaTType"):  # The missing values of pandas.
            return None
        case datetime.date():
            return str(value).removesuffix(" 00:00:00")
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return InvalidCell(f"{value!r:.40}, which is not UTF-8. Store it as text")
        case Mapping() | list() | tuple() if depth >= MAX_NESTING_DEPTH:
            return InvalidCell(f"nested more than {MAX_NESTING_DEPTH} levels deep. Flatten it")
        case Mapping():
            return {str(key): convert_value(item, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [convert_value(item, depth + 1) for item in value]
        case _ if hasattr(value, "tolist"):  # An array or a scalar of NumPy or PyTorch.
            return convert_value(value.tolist(), depth)
    return InvalidCell(f"of the type {type(value).__name__}. Convert it to a string or a number")


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def format_float(value: float | None) -> str | None:
    """Spreadsheets, and pandas beside a missing value, store the integer 7 as 7.0."""
    if value is None or value != value:
        return None
    if abs(value) >= _MAX_EXACT_NUMBER:
        return RoundedNumber(value)
    return str(int(value) if value.is_integer() else value)


def _is_integer(value: Decimal) -> bool:
    return value.is_finite() and value == value.to_integral_value()
