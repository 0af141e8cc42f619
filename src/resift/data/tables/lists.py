"""Rows that hold one query and a list of its passages, expanded to one row per passage."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from resift.data.columns import Schema, find_named_roles, normalize_name
from resift.data.tables.base import Row, Table
from resift.data.tables.cells import is_blank
from resift.errors import ResiftError

_LIST_NAMES = "docs?|candidates|ctxs|hits|results|passagetext"
_PASSAGE_ROLES = {"passage_id", "label", "rank", "score"}


class ExpandedTable(Table):
    """`list_name` is a list of texts or ids, a list of objects, or an object of lists.

    The other lists of the same length have one item per passage too.
    """

    def __init__(self, table: Table, list_name: str, schema: Schema) -> None:
        super().__init__(table.name, schema, table.options)
        self.is_columnar = table.is_columnar
        self.source_name = table.source_name
        self.streamed_files = table.streamed_files
        self._table = table
        self._list_name = list_name
        self._has_passage_role: dict[str, bool] = {}

    def generate_rows(self, names: Collection[str] | None) -> Iterator[Row]:
        for location, fields in self._table.read_rows(None if names is None else {*names, self._list_name}):
            items = self._list_items(location, fields.get(self._list_name))
            other_fields = {name: cell for name, cell in fields.items() if name != self._list_name}
            lists = {
                name: cell
                for name, cell in other_fields.items()
                if isinstance(cell, list) and len(cell) == len(items)
            }
            for name in other_fields.keys() - lists.keys() if items else ():
                self._check_shared_cell(location, name, other_fields[name], items)
            for index, item in enumerate(items):
                cells = other_fields | {name: cell[index] for name, cell in lists.items()} | item
                yield f"{location}, passage {index + 1}", cells

    def _list_items(self, location: str, cell: Any) -> list[dict[str, Any]]:
        if isinstance(cell, dict):
            cell = transpose_lists(cell, location, self._list_name)
        elif not isinstance(cell, list):
            cell = [] if is_blank(cell) else [cell]
        # An `id` inside a passage is that passage's.
        return [
            {"passage_id" if key in ("id", "_id") else key: value for key, value in item.items()}
            if isinstance(item, dict)
            else {self._list_name: item}
            for item in cell
        ]

    def _check_shared_cell(self, location: str, name: str, cell: Any, items: list[dict[str, Any]]) -> None:
        """One label beside several passages is often the index of the relevant one, so it is not repeated."""
        if name not in self._has_passage_role:
            roles = find_named_roles([name], self.schema, self.options)
            is_ignored = any(
                role in self.options.columns and name not in self.options.columns[role] for role in roles
            )
            self._has_passage_role[name] = not roles.isdisjoint(_PASSAGE_ROLES) and not is_ignored
        is_valid = is_blank(cell) or name in items[0] or (len(items) == 1 and not isinstance(cell, list))
        if self._has_passage_role[name] and not is_valid:
            raise ResiftError(
                f"{location}: {name!r} is {cell!r:.60}, but {self._list_name!r} has {len(items)} item(s). "
                "Write a list with one item per passage, or ignore the column with --column ROLE="
            )


def transpose_lists(cell: dict[str, Any], location: str, name: str) -> list[dict[str, Any]]:
    """An object of lists as a list of objects. An object without lists is one item."""
    if not all(isinstance(value, list) for value in cell.values() if value is not None):
        return [cell]
    lists = {key: value for key, value in cell.items() if value is not None}
    if len(set(map(len, lists.values()))) > 1:
        raise ResiftError(
            f"{location}: the lists in {name!r} differ in length. Give each one item per passage."
        )
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def expand_lists(table: Table) -> Table:
    """`table`, or an `ExpandedTable` if its first rows have a list of passages per query."""
    if not {"query_id", "passage_id"} <= table.schema.keys():
        return table
    options = table.options
    # Positives and negatives are lists already.
    group_roles = find_named_roles(table.head_names, table.schema, options) & {"positive", "negative"}
    if any(options.columns.get(role, True) for role in group_roles):
        return table
    role = "passage" if "passage" in table.schema else "passage_id"
    schema = _pluralize_schema(table.schema, role)
    nested_names = [
        name
        for name in table.head_names
        if any(isinstance(fields.get(name), list | dict) for _, fields in table.head_rows)
    ]
    explicit_names = set(map(normalize_name, options.columns.get(role, ())))
    list_names = [name for name in nested_names if normalize_name(name) in explicit_names]
    if not list_names:
        flat_names = [name for name in table.head_names if name not in nested_names]
        if role in find_named_roles(flat_names, table.schema, options):
            return table
        list_names = [
            name
            for pattern in (*schema[role], "passages|documents")
            for name in nested_names
            if re.fullmatch(pattern, normalize_name(name))
        ]
    if not list_names and len(object_names := _find_object_columns(table, nested_names, role)) == 1:
        list_names = object_names
    return ExpandedTable(table, list_names[0], schema) if list_names else table


def _find_object_columns(table: Table, names: list[str], role: str) -> list[str]:
    """The columns that contain lists of objects in which a key has `role`."""
    return [
        name
        for name in names
        if any(
            isinstance(item, dict) and role in find_named_roles(item, table.schema, table.options)
            for _, fields in table.head_rows
            if isinstance(cell := fields.get(name), list)
            for item in cell[:1]
        )
    ]


def _pluralize_schema(schema: Schema, list_role: str) -> Schema:
    """The roles of a passage also match plural names, such as `labels` and `doc_ids`."""
    plural = {
        role: [f"(?:{pattern})s?" for pattern in patterns]
        if role not in ("query", "query_id")
        else [*patterns]
        for role, patterns in schema.items()
    }
    plural[list_role].insert(-1 if list_role == "passage" else len(plural[list_role]), _LIST_NAMES)
    return plural
