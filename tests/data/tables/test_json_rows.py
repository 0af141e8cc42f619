import json

import pandas as pd
import pytest
from table_files import get_contents, list_dicts

import resift
from resift import ResiftError, load
from resift.data.passages import read_passages
from resift.data.trec import read_qrels, read_run

ROWS = list_dicts(
    [["qid", "query", "pid", "passage", "label"], [1, "tea", 7, "Steep", 1], [1, "tea", 8, "Fly", 0]]
)


@pytest.fixture
def write_json(write_files):
    return lambda text, name="a.json": write_files({name: text}) / name


@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "a.txt"])
@pytest.mark.parametrize("indent", [None, 2])
def test_nested_run_and_judgments(write_json, name, indent):
    table = {'q "1"': {"a b": 2, "7": 0}, "query": {"score": 1}, "target": {"7": 1}, "score": {"7": 1}}
    path = write_json(json.dumps(table, indent=indent), name)
    assert read_qrels(path) == read_run(path) == table
    assert read_qrels(path, columns={"label": "stars", "query_id": "topic"}) == table
    assert resift.evaluate(path, path, "RR").means == {"RR": 1}


def test_nested_dicts_with_integer_ids():
    assert resift.evaluate({1: {7: 1}}, {"1": {8: 2.0, 7: 1.0}}, "RR").means == {"RR": 0.5}
    assert read_qrels({1: {7: "Exact"}}, label_map={"exact": 2}) == {"1": {"7": 2}}
    with pytest.raises(ResiftError, match="passage '7' has another value"):
        read_run({1: {7: 1.0, "7": 2.0}})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(
            ("a.json", pd.DataFrame(ROWS).to_json(orient=orient, indent=indent))
            for orient in ("columns", "index", "records", "split", "table")
            for indent in (0, 2)
        ),
        ("a.json", json.dumps(pd.DataFrame(ROWS).to_dict("list"))),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=1)),
        ("a.jsonl", json.dumps(ROWS, indent=1)),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("a.jsonl", "\n".join(json.dumps({"meta": {"url": "u" * 50}} | row) for row in ROWS)),
    ],
    ids=lambda value: value[:16],
)
def test_document_layouts(write_json, name, text):
    path = write_json(text, name)
    assert get_contents(load(path)) == get_contents(load(ROWS))
    assert read_qrels(path) == {"1": {"7": 1, "8": 0}}


@pytest.mark.parametrize("document", [{"7": "Tea pot"}, {"7": {"title": "Tea", "text": "pot"}}])
def test_texts_by_id(write_json, document):
    assert read_passages(write_json(json.dumps(document, indent=1))) == [("7", "Tea pot")]


@pytest.mark.parametrize(
    "text", ['{\n"a": 1\n}', '{"q": ["a"]}', "{}", "[\n1\n]", '{"q": {"a": {"b": 1}}}', "[[]]"]
)
@pytest.mark.parametrize("read_file", [load, read_run])
def test_valid_json_is_never_called_bad(write_json, text, read_file):
    with pytest.raises(ResiftError, match=r"a\.json") as raised:
        read_file(write_json(text))
    assert "bad JSON" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\n{"q": {\n"a": 1,\n"b" 2}}', "line 4: bad JSON at column 5"),
        ('{"q": {"a": 1, "a": 2}}', "line 1: .* the key 'a' twice"),
        ('{"q": {"a": "high"}}', "query 'q', passage 'a': the score is 'high'"),
        ('{"q": {"a": NaN}}', "query 'q', passage 'a': the score is ''"),
    ],
)
def test_invalid_run(write_json, text, message):
    with pytest.raises(ResiftError, match=message):
        read_run(write_json(text))


@pytest.mark.parametrize("separator", ["", "\n"])
def test_depth_limit(write_json, separator):
    def write_nested(depth):
        return write_json(f'{{"text": "tea",{separator} "a": {"[" * (depth - 1)}{"]" * (depth - 1)}}}')

    assert read_passages(write_nested(64)) == [("1", "tea")]
    for depth in (65, 1_000_000):
        with pytest.raises(ResiftError, match=r"line 1: .* more than 64 levels"):
            read_passages(write_nested(depth))


def test_a_frame_with_lists_of_passages_is_read_from_the_default_json_of_pandas(tmp_path):
    frame = pd.DataFrame({"query": ["a", "b"], "passages": [["x", "y"], ["z"]], "labels": [[1, 0], [2]]})
    frame.to_json(tmp_path / "groups.json")
    collection, expected = resift.load(tmp_path / "groups.json"), resift.load(frame)
    assert (collection.queries, collection.qrels) == ({"q1": "a", "q2": "b"}, expected.qrels)
    assert [text for _, text in collection.corpus] == ["x", "y", "z"]
