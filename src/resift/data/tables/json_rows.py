"""The rows of JSON Lines and of JSON documents."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from json.decoder import WHITESPACE  # type: ignore[attr-defined]
from pathlib import Path
from typing import Any

from resift.data.columns import Schema, find_named_roles, has_essential_roles
from resift.data.lines import get_suffix, read_all_lines
from resift.data.options import TableOptions
from resift.data.tables.base import Row
from resift.data.tables.cells import MAX_NESTING_DEPTH
from resift.errors import ResiftError


class _DuplicateKeyError(Exception):
    """Its argument is a key that has two different values in one object."""


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise _DuplicateKeyError(key)
    return result


def _make_decoder(**options: Any) -> json.JSONDecoder:
    """Numbers are decoded as text, because the id 1.10 is not 1.1. pandas writes a missing value as NaN."""
    return json.JSONDecoder(
        parse_int=str, parse_float=str, parse_constant=lambda name: None if name == "NaN" else name, **options
    )


_LINE_DECODER = _make_decoder()
# The keys of a document may be ids. JSON Lines is spared the cost of the check.
_DOCUMENT_DECODER = _make_decoder(object_pairs_hook=_build_object)


def read_json(path: Path) -> Any:
    """A whole JSON file, with its numbers as text."""
    return _parse_value(str(path), "".join(read_all_lines(path)), 1, _DOCUMENT_DECODER)


def read_json_rows(path: str, lines: Iterable[str], schema: Schema, options: TableOptions) -> Iterator[Row]:
    """Each top-level value is a row or an array of rows. A file's only value may also contain the rows."""
    values = _parse_values(path, lines)
    if not (first := next(values, None)):
        return
    second = next(values, None)
    if not second and isinstance(first[1], dict) and (rows := _find_rows(path, first[1], schema, options)):
        yield from rows
        return
    if not second and isinstance(first[1], list) and get_suffix(path) != ".jsonl":
        yield from _number_items(path, first[1])
        return
    for number, value in chain([first], [second] if second else [], values):
        location = f"{path}, line {number}"
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            yield from _number_items(location, value)
        else:
            yield location, _require_object(location, value)


def _parse_values(path: str, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Each top-level value and its first line. If the first line is a whole value, the file streams."""
    numbered_lines = enumerate(lines, 1)
    number, line = next(((number, line) for number, line in numbered_lines if line.strip()), (0, ""))
    if not line:
        return
    try:
        value = _parse_value(path, line.rstrip(), number, _DOCUMENT_DECODER)
    except _JsonSyntaxError:
        yield from _parse_documents(path, line + "".join(line for _, line in numbered_lines), number)
        return
    yield number, value
    for number, line in numbered_lines:
        if text := line.strip():
            yield number, _parse_value(path, text, number, _LINE_DECODER)


def _parse_documents(path: str, text: str, number: int) -> Iterator[tuple[int, Any]]:
    """Values that may span lines, as jq writes them. `text` starts at line `number`."""
    first_line = number
    end = start = 0
    while (next_start := WHITESPACE.match(text, end).end()) < len(text):
        number += text.count("\n", start, next_start)
        start = next_start
        try:
            value, end = _DOCUMENT_DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _JsonSyntaxError(path, first_line, error) from None
        except (RecursionError, _DuplicateKeyError) as error:
            raise _make_value_error(path, number, error) from None
        if _is_too_deep(value):
            raise _make_value_error(path, number)
        yield number, value


class _JsonSyntaxError(ResiftError):
    def __init__(self, path: str, first_line: int, error: json.JSONDecodeError) -> None:
        super().__init__(
            f"{path}, line {first_line + error.lineno - 1}: bad JSON at column {error.colno} ({error.msg}). "
            "Repair it; JSON Lines has one complete object per line."
        )


def _parse_value(path: str, text: str, first_line: int, decoder: json.JSONDecoder) -> Any:
    try:
        value = decoder.decode(text)
    except json.JSONDecodeError as error:
        raise _JsonSyntaxError(path, first_line, error) from None
    except (RecursionError, _DuplicateKeyError) as error:
        raise _make_value_error(path, first_line, error) from None
    if text.count("[") + text.count("{") > MAX_NESTING_DEPTH and _is_too_deep(value):
        raise _make_value_error(path, first_line)
    return value


def _is_too_deep(value: Any) -> bool:
    containers = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_NESTING_DEPTH):
        items = chain.from_iterable(item.values() if type(item) is dict else item for item in containers)
        if not (containers := [item for item in items if type(item) in (list, dict)]):
            return False
    return True


def _make_value_error(path: str, number: int, cause: Exception | None = None) -> ResiftError:
    problem = (
        f"has the key {cause.args[0]!r:.80} twice in one object, with different values. Keep one"
        if isinstance(cause, _DuplicateKeyError)
        else f"is nested more than {MAX_NESTING_DEPTH} levels deep. Flatten it"
    )
    return ResiftError(f"{path}, line {number}: the JSON value {problem}.")


def _require_object(location: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ResiftError(f'{location}: {value!r:.80} is not an object. Write it as {{"text": ...}}.')
    return value


def _number_items(location: str, items: Iterable[Any]) -> Iterator[Row]:
    for number, item in enumerate(items, 1):
        item_location = f"{location}, item {number}"
        yield item_location, {"text": item} if isinstance(item, str) else _require_object(item_location, item)


def _find_rows(
    path: str, document: dict[str, Any], schema: Schema, options: TableOptions
) -> Iterator[Row] | None:
    """The rows that an object contains. None means that it is a row itself."""
    values = list(document.values())
    are_objects = bool(values) and all(isinstance(value, dict) for value in values)
    roles = find_named_roles(document, schema, options)
    is_pair_schema = "query" not in schema and "passage" not in schema
    # The keys of a run may be the texts of queries, such as "target" and "score".
    has_column_keys = has_essential_roles(roles, schema) if is_pair_schema else len(roles) > 1
    # In a collection, the other columns may be lists with plural names, which match no role.
    has_column_keys = has_column_keys or ("query" in roles and "passage" in schema)
    match document:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return _number_items(path, (dict(zip(map(str, names), row, strict=False)) for row in rows))
    if has_column_keys and are_objects:  # The default of pandas: {column: {index: cell}}.
        keys = dict.fromkeys(chain.from_iterable(values))
        return _number_items(
            path, ({name: cells.get(key) for name, cells in document.items()} for key in keys)
        )
    if has_column_keys and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return _number_items(
            path, (dict(zip(document, row, strict=True)) for row in zip(*values, strict=True))
        )
    # {index: row} has column names where {query id: {passage id: value}} has ids.
    if are_objects and is_pair_schema and len(find_named_roles(values[0], schema, options)) < 2:
        return _read_pairs(path, document, schema, options)
    if roles:
        return None
    arrays = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(arrays) == 1:  # Such as {"data": [...]}.
        return _number_items(path, arrays[0])
    if are_objects or (values and all(isinstance(value, str) for value in values)):
        return _read_keyed_rows(path, document, schema, options)
    return None


def _get_column_name(role: str, options: TableOptions) -> str:
    """The name under which a cell gets `role`, whatever `options.columns` names for other files."""
    return next(iter(options.columns.get(role, ())), role)


def _read_pairs(path: str, document: dict[str, Any], schema: Schema, options: TableOptions) -> Iterator[Row]:
    """A run or judgments as {query id: {passage id: value}}."""
    roles = ("query_id", "passage_id", "label" if "label" in schema else "score")
    query_name, passage_name, value_name = (_get_column_name(role, options) for role in roles)
    for query_id, hits in document.items():
        for passage_id, value in hits.items():
            yield (
                f"{path}, query {query_id!r}, passage {passage_id!r}",
                {query_name: query_id, passage_name: passage_id, value_name: value},
            )


def _read_keyed_rows(
    path: str, document: dict[str, Any], schema: Schema, options: TableOptions
) -> Iterator[Row] | None:
    """{id: text} or {id: row}. The key is the id of a passage or a query, unless the row has its own."""
    id_roles = [role for role in ("query_id", "passage_id") if role in schema]
    first_value = next(iter(document.values()))
    if len(id_roles) != 1:
        return _number_items(path, document.values()) if isinstance(first_value, dict) else None
    [id_role] = id_roles
    text_name = _get_column_name(id_role.removesuffix("_id"), options)
    rows = (value if isinstance(value, dict) else {text_name: value} for value in document.values())
    if isinstance(first_value, dict) and id_role in find_named_roles(first_value, schema, options):
        return _number_items(path, rows)
    id_name = _get_column_name(id_role, options)
    return _number_items(path, ({id_name: key, **row} for key, row in zip(document, rows, strict=True)))
