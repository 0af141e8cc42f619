"""pandas and polars frames, lists of dicts and dicts of lists. None of them needs pyarrow."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from resift.data.columns import Schema
from resift.data.options import TableOptions
from resift.data.tables.base import Row, Table
from resift.data.tables.cells import convert_value, is_blank
from resift.errors import ResiftError

type _Columns = tuple[list[str], Callable[[int], Iterable[Any]]]
"""The column names, and a function from a column's index to its values."""


class MemoryTable(Table):
    """A table whose columns are Python iterables. Rows are numbered from 1."""

    is_columnar = True

    def __init__(self, name: str, data: Any, schema: Schema, options: TableOptions) -> None:
        super().__init__(name, schema, options)
        self.header, self._get_column = _list_columns(name, data)

    def generate_rows(self, names: Collection[str] | None) -> Iterator[Row]:
        indices = [index for index, name in enumerate(self.header) if names is None or name in names]
        selected_names = [self.header[index] for index in indices]
        columns = (map(convert_value, self._get_column(index)) for index in indices)
        for number, cells in enumerate(zip(*columns, strict=True), 1):
            if not all(map(is_blank, cells)):
                yield f"{self.name}, row {number}", dict(zip(selected_names, cells, strict=True))


def get_package_names(data: object) -> set[str]:
    """The packages that define the object's class and its bases. This imports none of them."""
    return {base.__module__.partition(".")[0] for base in type(data).__mro__}


def is_table_data(data: object) -> bool:
    """Whether `data` could be a table in memory."""
    is_frame = not get_package_names(data).isdisjoint(("pandas", "polars", "pyarrow", "datasets"))
    return is_frame or (isinstance(data, Iterable) and not isinstance(data, str | bytes))


def _list_columns(name: str, data: Any) -> _Columns:
    packages = get_package_names(data)
    if "pandas" in packages and hasattr(data, "columns"):
        # set_index("query_id") moves a column into the index.
        levels = [level for level in data.index.names if level is not None and level not in data.columns]
        frame = data.reset_index(levels) if levels else data
        return list(map(str, frame.columns)), lambda index: frame.iloc[:, index].tolist()
    if "polars" in packages and hasattr(data, "collect_schema"):
        frame = data.lazy().collect()
        return frame.columns, lambda index: frame.to_series(index).to_list()
    if isinstance(data, Mapping):
        return _list_dict_columns(name, data)
    rows = [_get_row_mapping(f"{name}, row {number}", row) for number, row in enumerate(data, 1)]
    keys = list(dict.fromkeys(key for row in rows for key in row))
    return list(map(str, keys)), lambda index: (row.get(keys[index]) for row in rows)


def _list_dict_columns(name: str, data: Mapping[Any, Any]) -> _Columns:
    columns: Sequence[Any] = list(data.values())
    are_lists = all(isinstance(column, Sized) and not isinstance(column, str | Mapping) for column in columns)
    if not are_lists or len(set(map(len, columns))) > 1:
        raise ResiftError(
            f"The {name} {data!r:.80} is not a table. Map each column name to a list, all of one length, "
            "or pass a list of dicts."
        )
    return list(map(str, data)), columns.__getitem__


def _get_row_mapping(location: str, row: Any) -> Mapping[Any, Any]:
    if isinstance(row, Mapping):
        return row
    if hasattr(row, "_asdict"):  # A named tuple, as ir_datasets and ir_measures yield.
        return dict(row._asdict())
    raise ResiftError(f"{location}: {row!r:.80} is not a dict. Pass one dict per row, keyed by column name.")
