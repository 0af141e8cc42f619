"""The interface of a table, and the step from its rows to records that are keyed by role."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from resift.data.columns import ColumnMapping, RowReader, Schema
from resift.data.options import TableOptions
from resift.data.records import Record
from resift.data.spreadsheet import RUN_COLUMNS, unescape_cell
from resift.errors import ResiftError

type Row = tuple[str, dict[str, Any]]
"""A row's location ("FILE, line N") and its cells, keyed by column name."""

_HEAD_ROW_COUNT = 20


class Table(ABC):
    """Unless it is columnar, a table is read once, since it may be a pipe: call one `read` method."""

    is_columnar = False
    """Whether it can be read repeatedly, at a cost that depends only on the requested columns."""
    is_headerless = False
    """Whether its columns are identified by position."""

    def __init__(self, name: str, schema: Schema, options: TableOptions) -> None:
        self.name = name
        self.schema = schema
        self.options = options
        self.header: list[str] = []
        """Empty if each row names its own columns. A text file sets it when its first row is read."""
        self.header_location = name
        self.source_name: str | None = None
        """`name` with an absolute path. None for data in memory."""
        self.streamed_files: Sequence[Path] = ()
        """The files of a columnar table that is read from disk each time."""

    @abstractmethod
    def generate_rows(self, names: Collection[str] | None) -> Iterator[Row]:
        """The rows that are not blank. A columnar table may omit the columns that are not in `names`."""

    @cached_property
    def _rows(self) -> Iterator[Row]:
        return self.generate_rows(None)

    @cached_property
    def head_rows(self) -> list[Row]:
        """The first rows. `read_rows` yields them too."""
        return list(islice(self.generate_rows(None) if self.is_columnar else self._rows, _HEAD_ROW_COUNT))

    @property
    def head_names(self) -> list[str]:
        """The header, or else the column names of the first rows."""
        head_names = _collect_names(self.head_rows)
        return self.header or head_names

    def read_rows(self, names: Collection[str] | None = None) -> Iterator[Row]:
        return self.generate_rows(names) if self.is_columnar else chain(self.head_rows, self._rows)

    def stream_records(self, resolve_roles: Callable[[ColumnMapping], None]) -> Iterator[Record]:
        """Stream the records. `resolve_roles` validates the mapping of each distinct set of column names."""
        if self.is_columnar:
            yield from self.read_records(lambda mapping, _: resolve_roles(mapping))
            return
        builders: dict[tuple[str, ...], Callable[[str, dict[str, Any]], Record]] = {}
        for location, fields in self.read_rows():
            names = tuple(fields)
            if (build_record := builders.get(names)) is None:
                mapping = self._map_columns(location, names)
                resolve_roles(mapping)
                self._check_row_length(location, fields, mapping)
                if not self.is_headerless:
                    mapping.log_columns(self.name)
                build_record = builders[names] = self._make_record_builder(mapping.roles)
            yield build_record(location, fields)

    def read_records(self, resolve_roles: Callable[[ColumnMapping, RowReader], None]) -> Iterator[Record]:
        """The records under one mapping, for which `resolve_roles` may inspect every value."""
        mapping = self.resolve_mapping(resolve_roles)
        return self.read_mapped_records(mapping) if mapping else iter(())

    def resolve_mapping(
        self, resolve_roles: Callable[[ColumnMapping, RowReader], None]
    ) -> ColumnMapping | None:
        """One mapping for all rows, or None if there are none. Only a columnar table stays out of memory."""
        if not self.head_rows:
            return None
        names = self.head_names if self.is_columnar else _collect_names(self._loaded_rows)
        mapping = self._map_columns(self.head_rows[0][0], names)
        resolve_roles(mapping, lambda names: (fields for _, fields in self._reread_rows(names)))
        mapping.log_columns(self.name)
        return mapping

    def read_mapped_records(self, mapping: ColumnMapping) -> Iterator[Record]:
        """The records under the result of `resolve_mapping`. It may be called repeatedly."""
        build_record = self._make_record_builder(mapping.roles)
        for location, fields in self._reread_rows(mapping.used):
            if not self.is_columnar:
                self._check_row_length(location, fields, mapping)
            yield build_record(location, fields)

    @cached_property
    def _loaded_rows(self) -> list[Row]:
        return list(self.read_rows())

    def _reread_rows(self, names: Collection[str]) -> Iterable[Row]:
        return self.generate_rows(names) if self.is_columnar else self._loaded_rows

    def _make_record_builder(self, roles: dict[str, list[str]]) -> Callable[[str, dict[str, Any]], Record]:
        """An absent key gives None, and a role with several columns gives a list."""
        single_roles = [(role, names[0]) for role, names in roles.items() if len(names) == 1]
        multiple_roles = [(role, names) for role, names in roles.items() if len(names) > 1]
        is_escaped = set(RUN_COLUMNS) <= set(self.header)

        def build_record(location: str, fields: dict[str, Any]) -> Record:
            cells = {role: fields.get(name) for role, name in single_roles}
            for role, names in multiple_roles:
                cells[role] = [fields.get(name) for name in names]
            if is_escaped:
                cells |= {role: unescape_cell(cell) for role, cell in cells.items() if type(cell) is str}
            return Record(location, cells)

        return build_record

    def _map_columns(self, location: str, names: Sequence[str]) -> ColumnMapping:
        location = self.header_location if self.header else location
        return ColumnMapping(location, self.header or names, self.schema, self.options)

    def _check_row_length(self, location: str, fields: dict[str, Any], mapping: ColumnMapping) -> None:
        """A row may be shorter than the header if it lacks only unused columns."""
        if len(fields) < len(self.header) and not all(name in fields for name in mapping.used):
            raise ResiftError(
                f"{location}: {len(fields)} field(s) under a header of {len(self.header)}. "
                "Add the missing fields, and quote any field that contains a line break."
            )


def _collect_names(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for _, fields in rows for name in fields))
