"""Excel and OpenDocument workbooks: their sheets, and the table in a sheet."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile, is_zipfile
from zlib import error as ZlibError

lazy from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from resift.data.columns import Schema, find_named_roles, has_essential_roles
from resift.data.options import TableOptions
from resift.data.tables.base import Row, Table
from resift.data.tables.cells import InvalidCell, convert_value, is_blank
from resift.data.tables.xlsx import Corrections, find_corrections
from resift.errors import ResiftError, require_extra
from resift.progress import log

MAX_EXPANDED_SIZE = 1 << 30
"""Maximum number of bytes in a workbook's unzipped parts."""
MAX_EXPANSION_RATIO = 200
"""Maximum ratio of unzipped to zipped size, for a workbook that expands to more than `_SMALL_SIZE`."""

_SMALL_SIZE = 16 << 20
_HEADER_SEARCH_ROW_COUNT = 30


@dataclass(frozen=True, eq=False)
class Sheet:
    """A worksheet that is not empty, loaded into memory."""

    path: Path
    name: str
    data: Any
    """A `CalamineSheet`."""
    corrections: Corrections
    merged_ranges: list[tuple[tuple[int, int], tuple[int, int]]]

    def __str__(self) -> str:
        return f"{self.path}#{self.name}"

    def read_cells(self) -> Iterator[tuple[int, list[Any]]]:
        """The rows that are not blank, each with the number that the spreadsheet shows."""
        merged_cells: dict[int, list[tuple[int, int]]] = {}
        for (top, left), (bottom, _) in self.merged_ranges:
            if 0 <= (column := left - self.data.start[1]) < self.data.width:
                merged_cells.setdefault(top, []).append((column, bottom))
        repeated_cells: dict[int, tuple[Any, int]] = {}
        for index, cells in self._read_stored_cells():
            # A cell that is merged over several rows applies to each of them.
            for column, (cell, bottom) in repeated_cells.items():
                if index <= bottom:
                    cells[column] = cell
            for column, bottom in merged_cells.get(index, ()):
                repeated_cells[column] = cells[column], bottom
            yield index + 1, cells

    def _read_stored_cells(self) -> Iterator[tuple[int, list[Any]]]:
        # iter_rows starts at the sheet's first row, but at the first column that has a value.
        first_column = self.data.start[1]
        # It ends at the last value, which uncalculated formulas may follow.
        extra_rows = repeat([""] * self.data.width, max(self.corrections, default=0) - self.data.end[0])
        for index, values in enumerate(chain(self.data.iter_rows(preserve_errors=True), extra_rows)):
            if values.count("") == len(values) and index not in self.corrections:
                continue
            cells = list(map(_convert_sheet_value, values))
            for column, cell in self.corrections.get(index, {}).items():
                if 0 <= column - first_column < len(cells):
                    cells[column - first_column] = cell
            if not all(map(is_blank, cells)):
                yield index, cells

    def find_header(self, schema: Schema, options: TableOptions) -> tuple[int, list[str]]:
        """The number and the names of the first row that names the most roles."""
        rows = [
            (number, [cell if isinstance(cell, str) else "" for cell in cells])
            for number, cells in islice(self.read_cells(), _HEADER_SEARCH_ROW_COUNT)
        ]

        def rate_row(row: tuple[int, list[str]]) -> tuple[int, bool]:
            return len(find_named_roles(row[1], schema, options)), sum(map(bool, row[1])) > 1

        return max(rows, key=rate_row, default=(0, []))

    def has_table(self, schema: Schema, options: TableOptions) -> bool:
        _, header = self.find_header(schema, options)
        return has_essential_roles(find_named_roles(header, schema, options), schema)


class SheetTable(Table):
    def __init__(self, sheet: Sheet, schema: Schema, options: TableOptions) -> None:
        super().__init__(str(sheet), schema, options)
        self.source_name = f"{sheet.path.absolute()}#{sheet.name}"
        self._sheet = sheet
        self._header_number, self.header = sheet.find_header(schema, options)
        self.header_location = f"{sheet}, row {self._header_number}"

    def generate_rows(self, names: Collection[str] | None) -> Iterator[Row]:
        for number, cells in self._sheet.read_cells():
            if number < self._header_number:
                self.options.warn_once(
                    self.name, f"the header is in row {self._header_number}; the rows above it are left out."
                )
            elif number > self._header_number and cells != self.header:
                yield f"{self.name}, row {number}", dict(zip(self.header, cells, strict=False))


def load_sheets(path: Path, name: str | None) -> list[Sheet]:
    """The sheet `name`, or else every visible sheet that is not empty."""
    if not path.is_file():
        raise ResiftError(f"{path} is not a file. Check the path.")
    with require_extra("formats", f"Reading {path}"):
        import python_calamine  # noqa: F401
    with _report_unreadable(path):
        if is_zipfile(path):
            _check_expansion(path)
        # From a file object, the format is identified by content and not by the suffix.
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheets = [_load_sheet(path, workbook, name) for name in _select_sheet_names(path, workbook, name)]
    if not (sheets := [sheet for sheet in sheets if sheet.data.start]):
        raise ResiftError(f"{path}{f'#{name}' if name else ''} has no rows. Add a header and rows.")
    return sheets


def choose_sheet(sheets: list[Sheet], schema: Schema, options: TableOptions) -> Sheet:
    """The only sheet, or else the only one whose header names the essential roles of `schema`."""
    if len(sheets) == 1:
        return sheets[0]
    matches = [sheet for sheet in sheets if sheet.has_table(schema, options)]
    if len(matches) != 1:
        problem = "any of these sheets could be the table" if matches else "no sheet has the expected columns"
        candidates = matches or sheets
        raise ResiftError(
            f"{sheets[0].path}: {problem}: {', '.join(repr(sheet.name) for sheet in candidates)}. "
            f"Name one, as in {str(candidates[0])!r}{'' if matches else ', and use --column ROLE=NAME'}."
        )
    log_sheets(matches, sheets)
    return matches[0]


def log_sheets(used: list[Sheet], sheets: list[Sheet]) -> None:
    log.info(
        "%s: sheets used: %s; ignored: %s.",
        sheets[0].path,
        ", ".join(sheet.name for sheet in used),
        ", ".join(sheet.name for sheet in sheets if sheet not in used) or "none",
    )


@contextmanager
def _report_unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    except PasswordError:
        raise ResiftError(f"{path} is protected by a password. Save a copy without one.") from None
    except (CalamineError, BadZipFile, ZlibError, EOFError, ParseError) as error:
        remedy = (
            "Delete the cells that lie far outside the table"
            if "limit" in str(error)
            else "Save it again as .xlsx or, if it is a text file, give it the suffix .csv"
        )
        raise ResiftError(f"{path} cannot be read as a workbook ({error}). {remedy}.") from None


def _check_expansion(path: Path) -> None:
    with ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
        limit = min(MAX_EXPANDED_SIZE, max(_SMALL_SIZE, MAX_EXPANSION_RATIO * path.stat().st_size))
        if size > limit:
            raise ResiftError(
                f"{path} expands to {size:,} bytes, over the limit of {limit:,} for a workbook of its size. "
                "Save the table as CSV or Parquet."
            )
        # A part that is longer than its declared size fails its checksum.
        if damaged_name := archive.testzip():
            raise BadZipFile(f"{damaged_name} is damaged")


def _select_sheet_names(path: Path, workbook: CalamineWorkbook, requested: str | None) -> list[str]:
    worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if requested is None:
        return [sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]
    if names := [sheet.name for sheet in worksheets if sheet.name.casefold() == requested.casefold()]:
        return names
    raise ResiftError(
        f"{path} has no sheet {requested!r}. Use one of: {', '.join(sheet.name for sheet in worksheets)}."
    )


def _load_sheet(path: Path, workbook: CalamineWorkbook, name: str) -> Sheet:
    has_merged_cells = path.suffix.lower() != ".ods"  # calamine does not report those of ODS.
    data = workbook.get_sheet_by_name(name, load_merged_cells=has_merged_cells)
    return Sheet(
        path, name, data, find_corrections(path, name), data.merged_cell_ranges if has_merged_cells else []
    )


def _convert_sheet_value(value: Any) -> Any:
    if isinstance(value, CellError):
        return InvalidCell(f"the error {value.value}. Repair the formula, or clear the cell")
    return str(value).upper() if isinstance(value, bool) else convert_value(value)
