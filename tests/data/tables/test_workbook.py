import datetime
import zipfile
from contextlib import contextmanager

import pytest
import xlsxwriter
from table_files import get_contents, list_dicts, write_workbook

import resift
from resift import ResiftError, load
from resift.data.passages import read_passages

ROWS = [["query", "pid", "passage", "label"], ["tea", "007", "Steep it", 2], ["tea", "8", "Kites", 0]]
NOTES = [["Notes"], ["query", "What the user typed"], ["passage", "What was shown"]]


@pytest.fixture
def expected():
    return get_contents(load(list_dicts(ROWS)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.xlsx"


@contextmanager
def edit_sheet(path, first_row=0, first_column=0):
    """Yields a workbook and its sheet, which contains `ROWS`."""
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet("Data")
        for index, row in enumerate(ROWS):
            sheet.write_row(first_row + index, first_column, row)
        yield workbook, sheet


def replace_in_parts(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in content for content in parts.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content.replace(old, new))


def test_title_rows_empty_rows_and_repeated_header(path, expected, caplog):
    write_workbook(
        path, Data=[[], ["Query"], ["Exported", 2024], [], ROWS[0], [], ROWS[1], [" "], ROWS[0], ROWS[2]]
    )
    assert get_contents(load(path)) == expected
    assert "the header is in row 5" in caplog.text


@pytest.mark.parametrize("offset", [0, 27])
def test_numbers_formulas_and_merged_cells(path, expected, offset):
    with edit_sheet(path, offset, offset) as (workbook, sheet):
        sheet.merge_range(offset + 1, offset, offset + 2, offset, "tea")
        sheet.write_number(offset + 1, offset + 1, 7, workbook.add_format({"num_format": "000"}))
        sheet.write_number(offset + 2, offset + 1, 8.0, workbook.add_format({"num_format": "0.00"}))
        sheet.write_formula(offset + 1, offset + 2, '="Steep "&"it"', None, "Steep it")
        sheet.write_formula(offset + 1, offset + 3, "=1+1", None, 2)
        sheet.write_boolean(offset + 2, offset + 3, False)
        sheet.write(offset, offset + 4, "note")
        sheet.write_formula(offset + 1, offset + 4, "=1/0", None, "#DIV/0!")
    assert get_contents(load(path)) == expected


def test_dates(path):
    with edit_sheet(path) as (workbook, sheet):
        sheet.write_datetime(1, 1, datetime.date(2024, 1, 2), workbook.add_format({"num_format": "d-mmm"}))
    assert read_passages(path)[0] == ("2024-01-02", "Steep it")


@pytest.mark.parametrize(
    ("column", "content", "message"),
    [
        (3, ("=1+1",), "the label is a formula without a stored result"),
        (3, ("=1+1", None, ""), "the label is a formula without a stored result"),
        (2, ("=NA()", None, "#N/A"), "the passage is the error #N/A"),
        (1, (1234567890123456789,), "the passage_id .* may have lost digits"),
    ],
)
def test_cells_without_a_usable_value(path, column, content, message):
    with edit_sheet(path) as (_, sheet):
        sheet.write(2, column, *content)
    with pytest.raises(ResiftError, match=rf"a\.xlsx#Data, row 3: {message}"):
        load(path)


def test_last_row_of_uncalculated_formulas_is_not_dropped(path):
    with edit_sheet(path) as (_, sheet):
        for column in range(4):
            sheet.write_formula(5, column, "=A2", None, "")
    with pytest.raises(ResiftError, match=r"row 6: .* a formula without a stored result"):
        load(path)


def test_calculated_formula_may_be_zero(path, expected):
    with edit_sheet(path) as (_, sheet):
        sheet.write_formula(2, 3, "=1-1", None, 0)
    replace_in_parts(path, b' fullCalcOnLoad="1"', b"")
    assert get_contents(load(path)) == expected


def test_other_sheets_are_ignored(path, expected, caplog):
    caplog.set_level("INFO", "resift")
    assert get_contents(load(write_workbook(path, Notes=NOTES, Empty=[], Data=ROWS))) == expected
    assert "sheets used: Data; ignored: Notes." in caplog.text
    with edit_sheet(path) as (workbook, _):
        hidden = workbook.add_worksheet("Old")
        hidden.write_row(0, 0, ROWS[0])
        hidden.hide()
    assert get_contents(load(path)) == expected


def test_one_of_several_tables_must_be_named(path, expected):
    write_workbook(path, March=ROWS[:2], April=ROWS)
    with pytest.raises(ResiftError, match=r"'March', 'April'\. Name one, as in .*a\.xlsx#March"):
        load(path)
    assert get_contents(load(f"{path}#april")) == expected
    with pytest.raises(ResiftError, match=r"no sheet 'May'\. Use one of: March, April"):
        load(f"{path}#May")
    with pytest.raises(ResiftError, match="input"):
        resift.retrieve(f"{path}#April", output=path, overwrite=True)


def test_run_and_judgments_in_one_workbook(path):
    qrels = [["qid", "pid", "label"], [1, 7, 1]]
    write_workbook(path, labels=qrels, run=[["qid", "pid", "rank"], [1, 8, 1], [1, 7, 2]])
    assert resift.evaluate(f"{path}#labels", f"{path}#run", "RR").means == {"RR": 0.5}


def test_sheets_as_splits(path):
    write_workbook(path, Train=ROWS, Notes=NOTES, Validation=[ROWS[0], ["owl", "9", "Owls", 1]])
    assert load(path, split="dev").queries == {"q2": "owl"}


def test_sheets_as_corpus_queries_and_judgments(path):
    qrels = [["qid", "pid", "rating"], [1, 7, 2]]
    write_workbook(
        path, Passages=[["id", "text"], [7, "Tea"]], Queries=[["id", "text"], [1, "tea"]], Judgments=qrels
    )
    assert get_contents(load(path)) == ([("7", "Tea")], {"1": "tea"}, {"1": {"7": 2}}, None)
    assert resift.evaluate(path, {1: {7: 1}}, "RR").means == {"RR": 1}


def test_open_document(tmp_path, expected):
    def format_cell(value):
        if isinstance(value, int):
            return f'<table:table-cell office:value-type="float" office:value="{value}"/>'
        return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'

    rows = "".join(f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>" for row in ROWS)
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Data">{rows}</table:table>')
    assert get_contents(load(tmp_path / "a.ods")) == expected


def test_expansion_limit(path):
    write_workbook(path, Data=ROWS)
    replace_in_parts(path, b"<sheetData>", b"<sheetData>" + b" " * (17 << 20))
    with pytest.raises(ResiftError, match=r"expands to 17,\d+,\d+ bytes, over the limit of 16,777,216"):
        load(path)


def test_cell_limit(path):
    with edit_sheet(path) as (_, sheet):
        sheet.write("XFD1048576", "stray")
    with pytest.raises(ResiftError, match=r"max 100000000.*Delete the cells"):
        load(path)


@pytest.mark.parametrize("size", [0, 3, 2000])
def test_truncated_file(path, size):
    path.write_bytes(write_workbook(path, Data=ROWS).read_bytes()[:size])
    with pytest.raises(ResiftError, match="cannot be read as a workbook"):
        load(path)
