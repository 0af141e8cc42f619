"""Parquet and Arrow files, and Arrow data in memory. They are read in batches, by column."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from resift.data.columns import Schema
from resift.data.options import TableOptions
from resift.data.tables.base import Row, Table
from resift.data.tables.cells import convert_value, format_float, is_blank
from resift.data.tables.sources import ARROW_SUFFIXES, Shards
from resift.errors import ResiftError

_BATCH_SIZE = 1024
_READ_BUFFER_SIZE = 1 << 20  # Without a buffer, the reader loads a row group's whole column.
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ArrowFileTable(Table):
    """Parquet or Arrow files with the same columns."""

    is_columnar = True

    def __init__(self, shards: Shards, schema: Schema, options: TableOptions) -> None:
        super().__init__(str(shards), schema, options)
        # The files are read again later, when the working directory may have changed.
        self._shards = shards = Shards(
            shards.root.absolute(), tuple(file.absolute() for file in shards.files)
        )
        self.source_name = str(shards)
        self.streamed_files = shards.files
        for file in shards.files:
            with _report_unreadable(file):
                names = _read_schema(file).names
            names += [name for name in self._parse_partition(file) if name not in names]
            self.header = self.header or names
            if set(names) != set(self.header):
                raise ResiftError(
                    f"{file} has the columns {', '.join(names)}, but {shards.files[0]} has "
                    f"{', '.join(self.header)}. Give all shards the same columns."
                )

    def generate_rows(self, names: Collection[str] | None) -> Iterator[Row]:
        for file in self._shards.files:
            with _report_unreadable(file):
                arrow_schema = _read_schema(file)
                stored_names = _select_names(arrow_schema.names, names)
                partition = {
                    name: value
                    for name, value in self._parse_partition(file).items()
                    if name not in arrow_schema.names
                }
                batches = _read_batches(file, stored_names)
                yield from _convert_batches(str(file), batches, stored_names, arrow_schema, partition)

    def _parse_partition(self, file: Path) -> dict[str, str | None]:
        """The columns that Hive partitioning stores in directory names, such as `split=train`."""
        parts = (part.partition("=") for part in file.parent.relative_to(self._shards.root).parts)
        return {
            unquote(key): None if value == _NULL_PARTITION else unquote(value)
            for key, separator, value in parts
            if separator
        }


class ArrowDataTable(Table):
    """A pyarrow table or record batch, or a `datasets.Dataset`."""

    is_columnar = True

    def __init__(self, name: str, data: Any, schema: Schema, options: TableOptions) -> None:
        super().__init__(name, schema, options)
        self._data = data
        self._is_dataset = hasattr(data, "features")
        self._arrow_schema = data.features.arrow_schema if self._is_dataset else data.schema
        self.header = self._arrow_schema.names

    def generate_rows(self, names: Collection[str] | None) -> Iterator[Row]:
        # Dataset.data ignores filters and shuffles, and select_columns pickles the whole dataset.
        batches = self._data.with_format("arrow").iter(_BATCH_SIZE) if self._is_dataset else [self._data]
        return _convert_batches(self.name, batches, _select_names(self.header, names), self._arrow_schema, {})


@contextmanager
def _report_unreadable(file: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        kind = "Arrow" if _is_arrow_file(file) else "Parquet"
        raise ResiftError(
            f"{file} cannot be read as {kind} ({str(error).strip():.200}). "
            "Check the path, or download or export the file again."
        ) from None


def _select_names(available: list[str], requested: Collection[str] | None) -> list[str]:
    """Two columns of one name cannot be selected. `ColumnMapping` rejects them if they have a role."""
    return [
        name for name in available if available.count(name) == 1 and (requested is None or name in requested)
    ]


def _is_arrow_file(file: Path) -> bool:
    return file.suffix.lower() in ARROW_SUFFIXES


@contextmanager
def _open_arrow_file(file: Path) -> Iterator[tuple[Any, Iterable[Any]]]:
    """The schema and the batches. Feather is Arrow's file format, and `datasets` writes its stream format."""
    with pa.OSFile(str(file)) as source:
        is_file_format = source.read(6) == b"ARROW1"
        source.seek(0)
        if is_file_format:
            reader = pa.ipc.open_file(source)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(source)
            yield reader.schema, reader


def _read_schema(file: Path) -> Any:
    if _is_arrow_file(file):
        with _open_arrow_file(file) as (schema, _):
            return schema
    with pa.OSFile(str(file)) as source:
        return pq.ParquetFile(source).schema_arrow


def _read_batches(file: Path, names: list[str]) -> Iterator[Any]:
    if _is_arrow_file(file):
        with _open_arrow_file(file) as (_, batches):
            yield from batches
        return
    # Given a path, pyarrow would take a name such as s3://a for a URL, and .gz for a compressed stream.
    with pa.OSFile(str(file)) as source:
        reader = pq.ParquetFile(source, buffer_size=_READ_BUFFER_SIZE, pre_buffer=False)
        yield from reader.iter_batches(_BATCH_SIZE, columns=names, use_threads=False)


def _convert_batches(
    table_name: str,
    batches: Iterable[Any],
    names: list[str],
    arrow_schema: Any,
    constants: dict[str, str | None],
) -> Iterator[Row]:
    """The rows of the columns `names`, each with the cells `constants`."""
    class_names = _read_class_names(arrow_schema)
    number = 0
    for batch in batches:
        for start in range(0, batch.num_rows, _BATCH_SIZE):
            part = batch.slice(start, _BATCH_SIZE)
            columns = [_convert_column(part.column(name), class_names.get(name)) for name in names]
            for cells in zip(*columns, strict=True) if columns else repeat((), part.num_rows):
                number += 1
                if not (cells and all(map(is_blank, cells))):
                    yield f"{table_name}, row {number}", dict(zip(names, cells, strict=True), **constants)


def _convert_column(column: Any, class_names: dict[int, str] | None) -> Iterable[Any]:
    if class_names:
        return map(class_names.get, column.to_pylist())
    if pa.types.is_integer(column.type):
        column = column.cast(pa.string())
    elif pa.types.is_timestamp(column.type):  # Python's datetime has no nanoseconds.
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
    values: list[Any] = column.to_pylist()
    if column.type in (pa.string(), pa.large_string()):
        return values
    return map(format_float if column.type in (pa.float32(), pa.float64()) else convert_value, values)


def _read_class_names(arrow_schema: Any) -> dict[str, dict[int, str]]:
    """The names of each `datasets.ClassLabel` column. Its integers index the names, and are not grades."""
    match json.loads((arrow_schema.metadata or {}).get(b"huggingface", "{}")):
        case {"info": {"features": dict(features)}}:
            return {
                name: dict(enumerate(feature["names"]))
                for name, feature in features.items()
                if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
            }
    return {}
