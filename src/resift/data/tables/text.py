"""Tables in text files: JSON, CSV and TSV."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from itertools import chain, islice
from pathlib import Path

from resift.data.columns import Schema
from resift.data.formats import HEAD_LINE_COUNT, detect_format
from resift.data.lines import get_suffix, read_all_lines
from resift.data.options import TableOptions
from resift.data.tables.base import Row, Table
from resift.data.tables.json_rows import read_json_rows
from resift.errors import ResiftError

_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')


class TextTable(Table):
    """A file without a header has `default_columns`, separated by tabs. A caller may parse `lines` instead.

    A line is a header only if it names all of `required_roles`.
    """

    def __init__(
        self,
        path: str | Path,
        schema: Schema,
        options: TableOptions,
        default_columns: Sequence[str] = (),
        required_roles: Set[str] = frozenset(),
    ) -> None:
        super().__init__(str(path), schema, options)
        self.source_name = str(Path(path).absolute())
        self.default_columns = default_columns
        lines = read_all_lines(path, options.encoding)
        self.head = list(islice(lines, HEAD_LINE_COUNT))
        self.lines = chain(self.head, lines)
        self.format = detect_format(path, self.head, schema, options, required_roles)
        self.is_headerless = self.format.kind == "headerless"
        self.header_location = f"{path}, line {self.format.header_index + 1}"

    def generate_rows(self, names: Collection[str] | None) -> Iterator[Row]:
        if self.format.kind == "delimited":
            return self._read_delimited()
        if self.format.kind == "json":
            return read_json_rows(self.name, self.lines, self.schema, self.options)
        if get_suffix(self.name) == ".csv" and (start := "".join(self.head).strip()):
            raise ResiftError(
                f"{self.name}, line 1: {start.splitlines()[0][:80]!r} names no known column. Start the file "
                f"with a header such as {','.join(self.default_columns)}, or use --column ROLE=NAME."
            )
        return _parse_tsv(self.name, self.lines, self.default_columns)

    def _read_delimited(self) -> Iterator[Row]:
        delimiter = self.format.delimiter
        header_number = line_number = self.format.header_index + 1
        if "".join(islice(self.lines, self.format.header_index)).strip():
            self.options.warn_once(
                self.name, f"the header is on line {header_number}; the lines above it are left out."
            )
        csv.field_size_limit(2**31 - 1)
        reader = csv.reader(
            self.lines,
            delimiter=delimiter,
            strict=True,
            skipinitialspace=f"{delimiter} " in self.head[self.format.header_index],
        )
        try:
            header = self.header = next(reader)
            line_number = header_number + reader.line_num
            for cells in reader:
                if any(cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} field(s) under a header of {len(header)}")
                if cells != header and "".join(cells).strip():
                    yield f"{self.name}, line {line_number}", dict(zip(header, cells, strict=False))
                line_number = header_number + reader.line_num
        except csv.Error as error:
            raise ResiftError(
                f"{self.name}, line {line_number}: {error}. "
                f"Quote a field that contains {delimiter!r} or a quote, and double the quotes in it."
            ) from None


def read_tsv(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    """The rows of a published TSV file, whose columns are fixed."""
    return _parse_tsv(str(path), read_all_lines(path), columns)


def _parse_tsv(path: str, lines: Iterable[str], columns: Sequence[str]) -> Iterator[Row]:
    remedy = f"Write {'<TAB>'.join(columns)}, or name the columns in a header (see --column)."
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        location = f"{path}, line {number}"
        cells = split_tsv_line(line.rstrip("\r\n")) if len(columns) > 1 else [line.rstrip("\r\n")]
        if len(cells) < len(columns) or any(cells[len(columns) :]):
            raise ResiftError(f"{location}: {line.strip()[:60]!r} has {len(cells)} field(s). {remedy}")
        if columns[0] == "id" and " " in cells[0].strip():
            raise ResiftError(
                f"{location}: the id {cells[0][:60]!r} contains white space, which suggests a title row or "
                f"swapped columns. {remedy}"
            )
        yield location, dict(zip(columns, cells, strict=False))


def split_tsv_line(line: str) -> list[str]:
    """MS MARCO has no quoting, so quotes are removed only where a spreadsheet must have added them."""
    cells = line.split("\t")
    if '"' not in line:
        return cells
    is_fully_quoted = all(map(_QUOTED_CELL.fullmatch, cells))
    return [
        cell[1:-1].replace('""', '"')
        if (is_fully_quoted or '""' in cell) and _QUOTED_CELL.fullmatch(cell)
        else cell
        for cell in cells
    ]
