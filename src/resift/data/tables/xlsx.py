"""The cells of an .xlsx sheet whose stored value, which calamine reports, is not the one shown."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from zipfile import ZipFile, is_zipfile

from resift.data.tables.cells import InvalidCell

type Corrections = dict[int, dict[int, str | InvalidCell]]
"""Cells by row and column, both counted from 0."""

_WORKBOOK_PART = "xl/workbook.xml"
_RELATIONSHIPS_PART = "xl/_rels/workbook.xml.rels"
_STYLES_PART = "xl/styles.xml"
_FORMULA_END = re.compile(rb"</(\w+:)?f>")
_UNCALCULATED = InvalidCell(
    "a formula without a stored result. Open the workbook in a spreadsheet application, and save it"
)


def find_corrections(path: Path, sheet_name: str) -> Corrections:
    """Integers that a format such as `00000` pads with zeros, and formulas that were never calculated."""
    if not is_zipfile(path):
        return {}
    with ZipFile(path) as archive:
        parts = set(archive.namelist())
        if not {_WORKBOOK_PART, _RELATIONSHIPS_PART} <= parts:
            return {}
        workbook = ElementTree.fromstring(archive.read(_WORKBOOK_PART))
        if (part := _find_sheet_part(archive, workbook, sheet_name)) not in parts:
            return {}
        widths = _read_padded_widths(archive) if _STYLES_PART in parts else {}
        if not widths and not _FORMULA_END.search(archive.read(part)):
            return {}
        # Libraries that cannot calculate set this flag, and store 0 or nothing as a formula's result.
        needs_calculation = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
        corrections: Corrections = {}
        with archive.open(part) as file:
            for row, column, cell in _iterate_cells(file):
                if correction := _correct_cell(cell, widths, needs_calculation):
                    corrections.setdefault(row, {})[column] = correction
        return corrections


def _find_sheet_part(archive: ZipFile, workbook: Element, sheet_name: str) -> str:
    relationship_ids = {
        value
        for sheet in workbook.iterfind("{*}sheets/{*}sheet")
        if sheet.get("name") == sheet_name
        for key, value in sheet.items()
        if key.endswith("}id")
    }
    relationships = ElementTree.fromstring(archive.read(_RELATIONSHIPS_PART))
    target = next(
        (item.get("Target", "") for item in relationships if item.get("Id") in relationship_ids), ""
    )
    return posixpath.join("xl", target).lstrip("/")


def _read_padded_widths(archive: ZipFile) -> dict[str, int]:
    """The number of digits of each style whose number format consists of zeros, by the style's index."""
    styles = ElementTree.fromstring(archive.read(_STYLES_PART))
    format_widths = {
        number_format.get("numFmtId"): len(code)
        for number_format in styles.iterfind("{*}numFmts/{*}numFmt")
        if re.fullmatch("00+", code := number_format.get("formatCode", ""))
    }
    return {
        str(index): format_widths[style.get("numFmtId")]
        for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        if style.get("numFmtId") in format_widths
    }


def _iterate_cells(file: IO[bytes]) -> Iterator[tuple[int, int, Element]]:
    """Each cell with its row and column. An element without a reference follows the previous one."""
    row = -1
    for _, element in ElementTree.iterparse(file):
        if not element.tag.endswith("}row"):
            continue
        row = int(element.get("r", row + 2)) - 1
        column = -1
        for cell in element:
            column = _parse_column(reference) if (reference := cell.get("r")) else column + 1
            yield row, column, cell
        element.clear()


def _parse_column(reference: str) -> int:
    """27 for `AB3`."""
    number = 0
    for letter in reference.upper().rstrip("0123456789"):
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1


def _correct_cell(cell: Element, widths: dict[str, int], needs_calculation: bool) -> str | InvalidCell | None:
    if cell.get("t", "n") != "n":
        return None
    texts = {child.tag.rpartition("}")[2]: child.text for child in cell}
    value = texts.get("v") or ""
    if "f" in texts and (not value or (needs_calculation and value == "0")):
        return _UNCALCULATED
    width = widths.get(cell.get("s", "0"))
    return value.zfill(width) if width and value.isdecimal() and len(value) < width else None
