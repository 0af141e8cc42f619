import csv
import io
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.console import Console

from resift.reporting.tables import Table


def test_text_is_aligned_and_inert():
    table = Table(["Run", "AP"], [["[red]a\x1b\n", 0.5], ["中文", None]], "A caption.")
    assert table.render().splitlines() == [
        "Run               AP",
        "------------  ------",
        r"[red]a\x1b\n  0.5000",
        "中文",
        "A caption.",
    ]


@given(st.text(string.punctuation + "ab", min_size=1))
def test_a_markdown_parser_reads_any_name_as_text(name):
    markdown = Table(["Run", "AP"], [[name, 0.5]], f"Against {name}").render("markdown")
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    cells = [[(child.type, child.content) for child in token.children] for token in tokens if token.children]
    assert cells == [[("text", text)] for text in ("Run", "AP", name, "0.5000", f"Against {name}")]


def test_latex_is_escaped():
    lines = Table(["Run", "95%"], [[r"[a]_b&\input{x}", 0.5]], "A caption.").render("latex").splitlines()
    assert [lines[0], lines[2]] == ["% A caption.", r"\begin{tabular}{lr}"]
    assert lines[4].endswith(r"95\% \\")
    assert lines[6] == r"{[}a]\_b\&\textbackslash{}input\{x\} & 0.5000 \\"


@pytest.mark.parametrize(("name", "saved"), [("=1+1", "'=1+1"), ("\t@x", "'\t@x"), ('a,"b"\nc', 'a,"b"\nc')])
def test_csv_keeps_every_digit_and_holds_no_formula(name, saved):
    rows = list(csv.reader(io.StringIO(Table(["run", "x"], [[name, -1 / 3]]).render("csv"))))
    assert rows == [["run", "x"], [saved, repr(-1 / 3)]]


def test_the_last_column_wraps_to_the_terminal_width(monkeypatch):
    monkeypatch.setattr("resift.reporting.tables.get_console", lambda: Console(width=26))
    table = Table(["Rank", "Passage"], [[1, "[b]green tea\x1b needs two minutes"], [2, "中" * 11]], labels=0)
    assert table.render_wrapped().splitlines() == [
        "Rank  Passage",
        "----  -------",
        r"   1  [b]green tea\x1b",
        "      needs two minutes",
        "   2  " + "中" * 10,
        "      中",
    ]
    assert Table(["Rank", "Passage"], []).render_wrapped() == "Rank  Passage\n----  -------"
