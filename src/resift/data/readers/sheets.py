"""A workbook as a collection: one table, a sheet per split, or sheets of passages, queries and judgments."""

import re
from pathlib import Path

from resift.data.collection import Splits
from resift.data.columns import COLLECTION_SCHEMA
from resift.data.options import TableOptions
from resift.data.readers.directory import find_split_name
from resift.data.readers.parts import read_parts
from resift.data.readers.table import read_tables
from resift.data.tables.workbook import Sheet, choose_sheet, load_sheets, log_sheets
from resift.errors import ResiftError

_CORPUS_NAME = "corpus|collection|passages|docs|documents"
_QUERIES_NAME = "queries|topics"
_QRELS_NAME = r".*(qrels|judge?ments|labels|ratings).*"


def read_workbook(path: Path, sheet_name: str | None, options: TableOptions) -> Splits:
    sheets = load_sheets(path, sheet_name)
    default_split = find_split_name(path.name) or "test"
    if parts := _find_corpus_and_queries(sheets):
        qrels_sheets = _group_by_split(_find_sheets(sheets, _QRELS_NAME), default_split)
        log_sheets([*parts, *qrels_sheets.values()], sheets)
        return read_parts(f"{path.absolute()}#{parts[0].name}", *parts, qrels_sheets, options)
    split_sheets = [sheet for sheet in sheets if _is_split_name(sheet.name)]
    if len(split_sheets) > 1:
        log_sheets(split_sheets, sheets)
        return read_tables(_group_by_split(split_sheets, default_split), options)
    sheet = choose_sheet(sheets, COLLECTION_SCHEMA, options)
    return read_tables(
        {find_split_name(sheet.name) if sheet in split_sheets else default_split: sheet}, options
    )


def has_collection(path: Path, sheet_name: str | None, options: TableOptions) -> bool:
    """Whether the workbook has texts of queries and passages, as opposed to only judgments."""
    sheets = load_sheets(path, sheet_name)
    return bool(_find_corpus_and_queries(sheets)) or any(
        sheet.has_table(COLLECTION_SCHEMA, options) for sheet in sheets
    )


def _is_split_name(name: str) -> bool:
    return find_split_name(name) == name.strip().lower()


def _find_sheets(sheets: list[Sheet], pattern: str) -> list[Sheet]:
    return [sheet for sheet in sheets if re.fullmatch(pattern, sheet.name.strip().lower())]


def _find_corpus_and_queries(sheets: list[Sheet]) -> tuple[Sheet, Sheet] | None:
    match _find_sheets(sheets, _CORPUS_NAME), _find_sheets(sheets, _QUERIES_NAME):
        case [corpus], [queries]:
            return corpus, queries
    return None


def _group_by_split(sheets: list[Sheet], default_split: str) -> dict[str, Sheet]:
    splits: dict[str, Sheet] = {}
    for sheet in sheets:
        if (other := splits.setdefault(find_split_name(sheet.name) or default_split, sheet)) is not sheet:
            raise ResiftError(
                f"{sheet.path}: the sheets {other.name!r} and {sheet.name!r} are for the same split. "
                "Hide one, or put train, dev or test in their names."
            )
    return splits
