"""Rows that hold all the passages of a query."""

import json

import pandas as pd
import pytest
from table_files import get_contents, write_table

import resift
from resift import ResiftError, load
from resift.data.trec import read_run

PASSAGES = [{"docid": "a", "title": "Tea", "text": "Steep it"}, {"docid": "b", "title": "", "text": "Kites"}]
TEXTS = ["Tea Steep it", "Kites"]
FLAT_ROWS = [
    {"query": "tea", "pid": "a", "passage": TEXTS[0], "label": 1},
    {"query": "tea", "pid": "b", "passage": TEXTS[1], "label": 0},
]


@pytest.fixture(params=["jsonl", "parquet", "pandas"])
def make_source(request, tmp_path):
    def make_source(row):
        if request.param == "jsonl":
            (tmp_path / "a.jsonl").write_text(json.dumps(row))
            return tmp_path / "a.jsonl"
        path = write_table(tmp_path / "a.parquet", [list(row), list(row.values())])
        return path if request.param == "parquet" else pd.read_parquet(path)  # Lists become NumPy arrays.

    return make_source


@pytest.mark.parametrize(
    "row",
    [
        {"positive_passages": PASSAGES[:1], "negative_passages": PASSAGES[1:]},
        {
            "answers": ["steep"],
            "positive_ctxs": PASSAGES[:1],
            "negative_ctxs": [],
            "hard_negative_ctxs": PASSAGES[1:],
        },
        {"positive": PASSAGES[0], "negatives": {"id": ["b"], "text": ["Kites"]}},
        {"docs": TEXTS, "doc_ids": ["a", "b"], "labels": [1, 0], "tags": ["x"]},
        {"passage": TEXTS, "pid": ["a", "b"], "scores": [1.0, 0.0]},
        {"answers": ["x"], "passages": {"is_selected": [1, 0], "passage_text": TEXTS, "id": ["a", "b"]}},
        {"id": 5, "shown": [{"id": "a", "text": TEXTS[0], "rel": 1}, {"id": "b", "text": "Kites", "rel": 0}]},
        {"documents": PASSAGES, "label": [True, False]},
    ],
    ids=lambda row: ",".join(row),
)
def test_layouts_match_one_row_per_pair(make_source, row):
    assert get_contents(load(make_source({"query": "tea", **row}))) == get_contents(load(FLAT_ROWS))


def test_named_list_columns(make_source):
    source = make_source({"query": "tea", "shown": TEXTS, "keys": ["a", "b"], "stars": [1, 0]})
    columns = {"passage": "shown", "passage_id": "keys"}
    with pytest.raises(ResiftError, match="--column label=stars"):
        load(source, columns=columns)
    assert get_contents(load(source, columns=columns | {"label": "stars"})) == get_contents(load(FLAT_ROWS))


def test_run_with_lists(make_source):
    assert read_run(make_source({"qid": 1, "doc_ids": [7, 8], "scores": [0.5, 2]})) == {
        "1": {"7": 0.5, "8": 2}
    }


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"docs": TEXTS, "labels": [1]}, "'labels' is .*, but 'docs' has 2"),
        ({"docs": TEXTS, "label": 1}, "'label' is '1', but 'docs' has 2"),
        ({"passages": {"text": TEXTS, "label": [1]}}, "differ in length"),
        ({"docs": TEXTS, "labels": ["1", "good"]}, "passage 2: the label is 'good'"),
        ({"positive_passages": [{"docid": "a"}]}, "a positive has the keys docid"),
    ],
)
def test_invalid_lists(make_source, row, message):
    with pytest.raises(ResiftError, match=message):
        load(make_source({"query": "tea", **row}))


@pytest.mark.parametrize("negatives", [["it's", 'a "b"\n', "c"], [], PASSAGES])
def test_lists_saved_in_csv_cells(tmp_path, negatives):
    rows = [["query", "positive", "negatives"], ["tea", "[1] Steep it [sic]", negatives]]
    path = write_table(tmp_path / "a.parquet", rows)
    pd.read_parquet(path).to_csv(tmp_path / "numpy.csv", index=False)
    write_table(tmp_path / "python.csv", rows)
    write_table(tmp_path / "json.csv", [rows[0], [*rows[1][:2], json.dumps(negatives)]])
    expected = get_contents(load(path))
    assert len(expected[0]) == 1 + len(negatives)
    for name in ("numpy", "python", "json"):
        assert get_contents(load(tmp_path / f"{name}.csv")) == expected


def test_training_groups_keep_their_ids(make_source):
    row = {
        "query_id": 3,
        "query": "tea",
        "positive_passages": PASSAGES[:1],
        "negative_passages": PASSAGES[1:],
    }
    [group] = resift.sample(make_source(row), num_negatives=1).groups
    assert (group.query_id, group.positive.text, group.negatives[0].id) == ("3", "Tea Steep it", "b")
