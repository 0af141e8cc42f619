import csv

from hypothesis import given
from hypothesis import strategies as st

from resift import load
from resift.data.spreadsheet import RUN_COLUMNS, escape_cell, unescape_cell
from resift.data.trec import read_qrels, read_run

IDS = ["-Ab3", "'-Ab3", "''=1", "'tis", "'", "+1", "@a", "a-b"]


@given(st.text("'=+-@ \t\ra"))
def test_escaping_is_reversible_and_leaves_no_formula(text):
    escaped = escape_cell(text)
    assert unescape_cell(escaped) == text
    assert not escaped.lstrip().startswith(("=", "+", "-", "@"))


def test_csv_run_round_trips(tmp_path):
    path = tmp_path / "out.csv"
    with path.open("w", newline="") as file:
        rows = (
            [escape_cell("-q"), "tea", 1, -1.5, escape_cell(passage_id), escape_cell("=1+1")]
            for passage_id in IDS
        )
        csv.writer(file).writerows([RUN_COLUMNS, *rows])
    assert read_run(path) == {"-q": dict.fromkeys(IDS, -1.5)}
    assert dict(load(path).corpus) == dict.fromkeys(IDS, "=1+1")


def test_other_tables_are_not_unescaped(write_files):
    directory = write_files(
        {"qrels.csv": "qid,pid,label\n" + "".join(f"q,{passage_id},1\n" for passage_id in IDS)}
    )
    assert read_qrels(directory / "qrels.csv") == {"q": dict.fromkeys(IDS, 1)}
