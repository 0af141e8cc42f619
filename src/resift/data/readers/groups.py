"""The passages in a row's `positive` and `negative` cells: texts, objects, or lists of either."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from resift.data.columns import PASSAGE_SCHEMA, ColumnMapping
from resift.data.options import TableOptions
from resift.data.records import Record
from resift.data.tables.cells import convert_value
from resift.data.tables.lists import transpose_lists
from resift.errors import ResiftError

# pandas separates the strings of a list by commas, and those of a NumPy array by white space.
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_STRING_LIST = re.compile(rf"\[(?:(?:{_STRING.pattern}),?\s*)*+\]")


def list_group_passages(record: Record, role: str) -> Iterator[Record]:
    """A record with the roles of a passage for each passage in the cell."""
    for item in _flatten_cell(record.fields.get(role), record.location, role):
        if isinstance(item, dict):
            try:
                roles = _map_keys(tuple(item))
            except ResiftError:
                raise ResiftError(
                    f"{record.location}: a {role} has the keys {', '.join(item)}. "
                    "Give it one key for its text, such as text, and at most one for its id."
                ) from None
            yield Record(record.location, {key_role: item[key] for key_role, key in roles})
        else:
            yield Record(record.location, {"passage": Record(record.location, {role: item}).get_text(role)})


def is_empty_list(cell: Any) -> bool:
    return cell in ([], "[]")


@lru_cache(maxsize=64)
def _map_keys(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    mapping = ColumnMapping("", keys, PASSAGE_SCHEMA, TableOptions())
    mapping.require_roles("passage")
    return [(role, key) for role, [key] in mapping.roles.items()]


def _flatten_cell(cell: Any, location: str, role: str) -> list[Any]:
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        return _parse_list(cell)
    if isinstance(cell, dict):
        return transpose_lists(cell, location, role)
    if isinstance(cell, list):
        return [leaf for item in cell for leaf in _flatten_cell(item, location, role)]
    return [cell]


def _parse_list(text: str) -> list[Any]:
    """The items of a list of strings or objects that was saved in a CSV cell. Other text is one passage."""
    try:
        with warnings.catch_warnings(action="ignore"):  # For an invalid escape sequence.
            if text.startswith(('["', '[{"')) and (items := _try_json(text)):
                return items
            if _STRING_LIST.fullmatch(text):
                return list(map(ast.literal_eval, _STRING.findall(text)))
            if text.startswith("[{'"):
                return list(convert_value(ast.literal_eval(text.replace("}\n {", "}, {"))))
    except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
        pass
    return [text]


def _try_json(text: str) -> list[Any]:
    try:
        return list(convert_value(json.loads(text)))
    except json.JSONDecodeError:
        return []
