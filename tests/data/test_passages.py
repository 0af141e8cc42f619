import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resift import ResiftError
from resift.data.passages import read_passages, read_scored_passages

EXPECTED = [("007", 'Tea, "hot"'), ("1.10", "NA")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", '007\tTea, "hot"\n1.10\tNA\n'),
        ("a.tsv", '007\t"Tea, ""hot"""\n"1.10"\t"NA"\n'),
        ("a.tsv.gz", 'text\tid\n"Tea, ""hot"""\t007\nNA\t1.10'),
        ("a.csv", 'id,text\r\n007,"Tea, ""hot"""\r\n,\r\n1.10,NA\r\n1.10,NA\r\n'),
        ("a.CSV", '\ufeffExport;;\n\nDoc ID;Body;\n007;"Tea, ""hot""";\n1.10;NA;\n'),
        ("a.jsonl", '{"id": "007", "contents": "Tea, \\"hot\\""}\n\n{"docid": 1.10, "text": "NA"}'),
        ("a.json", '[{"_id": "007", "title": "Tea,", "text": "\\"hot\\""}, {"_id": 1.10, "text": "NA"}]'),
    ],
)
def test_every_format_gives_the_same_text(write_files, name, content):
    assert read_passages(write_files({name: content}) / name) == EXPECTED


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text\n\n{braces}\tand a tab\n", [("1", "text"), ("3", "{braces}\tand a tab")]),
        ('{"text": "tea"}\n{"text": "milk"}\n', [("1", "tea"), ("2", "milk")]),
        ("id,text\nd 1,tea\n", [("d 1", "tea")]),
        ("Name, title, body, and so on\n", [("1", "Name, title, body, and so on")]),
        ("", []),
    ],
)
def test_standard_input(monkeypatch, content, expected):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    assert read_passages("-") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "1\ttea\n1\tmilk\n", "line 2: the id '1' came earlier"),
        ("a.tsv", "green tea\t1\n", "line 1: the id 'green tea' .* swapped columns"),
        ("a.tsv", "My passages\t\n1\ttea\n", "line 1: the id 'My passages' .* a title"),
        ("a.tsv", "1\ttea\nmilk\n", "line 2: 'milk' has 1 field"),
        ("a.csv", 'id,text\n1,"two\nlines"\n2,tea, hot\n', "line 4: 3 field"),
        ("a.csv", 'id,text\n1,"open\n2,tea\n', "line 2: unexpected end"),
        ("a.csv", "1,tea\n", "line 1: '1,tea' names no known column"),
        ("a.csv", "id,blurb\n1,tea\n", "line 1: no column is the passage"),
        ("a.csv", "text,text\na,b\n", "line 1: two columns"),
        ("a.csv", "id,text\n,tea\n", "line 2: the passage_id is empty"),
        ("a.jsonl", '{"text": "tea"}\n{"text": \n', "line 2: bad JSON"),
        ("a.jsonl", '{"text": ["tea"]}', "line 1: the passage is"),
        ("a.jsonl", "[1]", "line 1: .* is not an object"),
    ],
)
def test_bad_input_names_file_and_line(write_files, name, content, message):
    with pytest.raises(ResiftError, match=f"{name}, {message}"):
        read_passages(write_files({name: content}) / name)


def test_headerless_tsv_keeps_its_first_row_and_its_quotes(write_files):
    directory = write_files({"a.tsv": 'd1\ttext\nd2\t"Tea"\nd3\t"open\n'})
    assert read_passages(directory / "a.tsv") == [("d1", "text"), ("d2", '"Tea"'), ("d3", '"open')]


@given(st.lists(st.text(st.characters(codec="utf-8")), max_size=5), st.sampled_from(",;\t"))
def test_any_text_round_trips_through_csv_and_json(tmp_path_factory, texts, delimiter):
    directory = tmp_path_factory.mktemp("texts")
    rows = [(f"d{number}", text) for number, text in enumerate(texts)]
    with (directory / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *rows])
    lines = (json.dumps({"id": passage_id, "text": text}, ensure_ascii=False) for passage_id, text in rows)
    (directory / "a.jsonl").write_text("\n".join(lines), encoding="utf-8")
    assert read_passages(directory / "a.csv") == read_passages(directory / "a.jsonl") == rows


def test_first_stage_scores(write_files):
    path = write_files({"a.csv": "id,text,sim\na,tea,2\nb,kite,-1\na,tea,2.0\n"}) / "a.csv"
    passages = [("a", "tea"), ("b", "kite")]
    assert read_scored_passages(path) == (passages, None)
    assert read_scored_passages(path, columns={"score": "sim"}) == (passages, [2, -1])


@pytest.mark.parametrize(
    ("row", "message"),
    [('"id": "b"', "the score is ''"), ('"id": "a", "score": 2', "the id 'a' came earlier")],
)
def test_missing_or_conflicting_score(write_files, row, message):
    text = f'{{"id": "a", "text": "tea", "score": 1}}\n{{"text": "tea", {row}}}'
    with pytest.raises(ResiftError, match=f"line 2: {message}"):
        read_scored_passages(write_files({"a.jsonl": text}) / "a.jsonl")
