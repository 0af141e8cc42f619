"""Selection of the table class for a source."""

from collections.abc import Sequence, Set
from pathlib import Path

from resift.data.columns import Schema
from resift.data.options import TableOptions
from resift.data.tables.base import Table
from resift.data.tables.lists import expand_lists
from resift.data.tables.memory import MemoryTable, get_package_names, is_table_data
from resift.data.tables.sources import (
    Shards,
    TableData,
    is_columnar_file,
    is_workbook,
    list_columnar_files,
    make_shards,
    split_sheet_path,
)
from resift.data.tables.text import TextTable
from resift.errors import ResiftError, require_extra
lazy from resift.data.tables.workbook import Sheet, SheetTable, choose_sheet, load_sheets

type TableSource = str | Path | Shards | Sheet | TableData


def open_table(
    source: TableSource,
    schema: Schema,
    options: TableOptions,
    *,
    default_columns: Sequence[str] = (),
    required_roles: Set[str] = frozenset(),
) -> Table:
    """`default_columns` and `required_roles` apply to a text file: see `TextTable`."""
    if isinstance(source, str | Path):
        path, sheet_name = split_sheet_path(source)
        if path.is_dir() and (files := list_columnar_files(path)):
            source = make_shards(path, files)
        elif is_workbook(path):
            source = choose_sheet(load_sheets(path, sheet_name), schema, options)
        elif source != "-" and is_columnar_file(path):
            source = Shards(path.parent, (path,))
        else:
            table = TextTable(source, schema, options, default_columns, required_roles)
            return expand_lists(table) if table.format.kind == "json" else table
    if isinstance(source, Shards):
        with require_extra("formats", f"Reading {source}"):
            from resift.data.tables.arrow import ArrowFileTable
        return expand_lists(ArrowFileTable(source, schema, options))
    if is_table_data(source):
        return expand_lists(_open_data(source, schema, options))
    if isinstance(source, Sheet):
        return SheetTable(source, schema, options)
    raise ResiftError(f"{source!r:.80} is not a table. Pass a path, a data frame or a list of dicts.")


def _open_data(data: object, schema: Schema, options: TableOptions) -> Table:
    name = type(data).__name__
    if get_package_names(data) & {"pyarrow", "datasets"} and hasattr(data, "num_rows"):
        from resift.data.tables.arrow import ArrowDataTable

        return ArrowDataTable(name, data, schema, options)
    return MemoryTable(name, data, schema, options)
