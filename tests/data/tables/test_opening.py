"""Each format gives the result of the same data as a clean CSV file."""

import datetime
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from table_files import MEMORY_FORMATS, get_contents, list_dicts, write_table, write_workbook

import resift
from resift import ResiftError, load
from resift.data.corpus_loading import load_corpus
from resift.data.passages import read_passages
from resift.data.trec import read_qrels, read_run

PAIRS = [
    ["query_id", "query", "passage_id", "passage", "score", "label"],
    [1, "tea", "007", 'Steep it, "hot"\nor cold', 2.5, 2],
    [1, "tea", "7", "NA", -1.0, None],
    [20, "café", "a b", "=1+1", 1e-7, 0],
    [20, "café", "1.10", "中文", 0.0, 1],
]
SUFFIXES = [".parquet", ".parquet.gzip", ".feather", ".xlsx", ".json"]


@pytest.fixture(params=[*SUFFIXES, *MEMORY_FORMATS])
def make_source(request, tmp_path):
    if request.param in MEMORY_FORMATS:
        return MEMORY_FORMATS[request.param]
    return lambda rows: write_table(tmp_path / f"{len(list(tmp_path.iterdir()))}{request.param}", rows)


def test_collection_run_and_judgments(make_source, tmp_path):
    expected = load(write_table(tmp_path / "a.csv", PAIRS))
    assert expected.qrels == {"1": {"007": 2}, "20": {"a b": 0, "1.10": 1}}
    assert get_contents(load(make_source(PAIRS))) == get_contents(expected)
    assert read_run(make_source(PAIRS)) == expected.candidates
    assert read_qrels(make_source(PAIRS)) == expected.qrels


def test_evaluation_and_candidates(make_source, tmp_path):
    qrels = [["qid", "docid", "rating"], [1, 7, "Exact"], [1, 8, "Irrelevant"]]
    run = [["qid", "docid", "sim"], [1, 8, 0.9], [1, 7, 0.2]]
    options = {"columns": {"score": "sim"}, "label_map": {"exact": 1, "irrelevant": 0}}
    assert resift.evaluate(make_source(qrels), make_source(run), "RR", **options).means == {"RR": 0.5}
    assert resift.compare(make_source(PAIRS), [make_source(PAIRS)], "RR").means.popitem()[1] == {"RR": 0.75}
    collection = load(list_dicts(PAIRS))
    assert load(collection, candidates=make_source(run), **options).candidates == {"1": {"8": 0.9, "7": 0.2}}


def test_corpus_without_queries(make_source):
    corpus, _ = load_corpus(make_source([["id", "text"], [7, "tea"]]), None, None)
    assert list(corpus) == [("7", "tea")]


def test_corpus_in_shards_or_in_a_sheet(tmp_path):
    rows = [["text"], ["tea"], ["kite"]]
    for index in (1, 2):
        write_table(tmp_path / f"shards/part-{index}.parquet", [rows[0], rows[index]])
    path = write_workbook(tmp_path / "a.xlsx", Notes=[["Exported today"]], Data=rows)
    for source in (tmp_path / "shards", path, f"{path}#Data"):
        assert [text for _, text in load_corpus(source, None, None)[0]] == ["tea", "kite"]


def test_ambiguous_columns_are_rejected(make_source):
    rows = [["query", "passage", "stars"], ["tea", "Steep it", 3], ["tea", "Kites", 0]]
    with pytest.raises(ResiftError, match="--column label=stars"):
        load(make_source(rows))
    assert sorted(load(make_source(rows), columns={"label": "stars"}).qrels["q1"].values()) == [0, 3]


@pytest.mark.parametrize("suffix", [".parquet", ".feather", ".xlsx"])
def test_files_of_a_directory(tmp_path, suffix):
    write_table(
        tmp_path / f"corpus{suffix}", [["_id", "title", "text"], [7, "Tea", "Steep it"], [8, None, "Kites"]]
    )
    write_table(tmp_path / f"queries{suffix}", [["_id", "text"], [1, "tea"]])
    write_table(tmp_path / f"qrels/dev{suffix}", [["query-id", "corpus-id", "score"], [1, 7, 2]])
    collection = load(tmp_path, split="dev")
    assert get_contents(collection) == (
        [("7", "Tea Steep it"), ("8", "Kites")],
        {"1": "tea"},
        {"1": {"7": 2}},
        None,
    )
    assert read_passages(tmp_path / f"corpus{suffix}") == list(collection.corpus)
    assert list(resift.retrieve(collection)["1"]) == ["7"]


def test_text_file_supersedes_its_workbook(tmp_path, caplog):
    for name in ("corpus", "queries"):
        write_table(tmp_path / f"{name}.csv", [["id", "text"], ["a", "exported"]])
        write_table(tmp_path / f"{name}.xlsx", [["id", "text"], ["a", "original"]])
    assert get_contents(load(tmp_path))[:2] == ([("a", "exported")], {"a": "exported"})
    assert "queries.xlsx is ignored" in caplog.text


TEXTS = st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip)


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.sampled_from(["tea", "7"]), TEXTS, st.none() | st.integers(-1, 3)),
        min_size=1,
        max_size=4,
        unique_by=lambda row: row[1],
    )
)
def test_any_rows_match_csv(tmp_path_factory, rows):
    directory = tmp_path_factory.mktemp("rows")
    rows = [["query", "passage", "label"], *rows]
    expected = get_contents(load(write_table(directory / "a.csv", rows)))
    for source in (
        write_table(directory / "a.parquet", rows),
        list_dicts(rows),
        MEMORY_FORMATS["pandas"](rows),
    ):
        assert get_contents(load(source)) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (7.0, "7"),
        (np.float32(7), "7"),
        (np.int64(2**62 + 1), "4611686018427387905"),
        (Decimal("7.00"), "7"),
        (b"caf\xc3\xa9", "café"),
        (datetime.date(2024, 1, 2), "2024-01-02"),
        (pd.Timestamp("2024-01-02"), "2024-01-02"),
        (datetime.datetime(2024, 1, 2, 3, 4), "2024-01-02 03:04:00"),
    ],
)
def test_typed_ids(value, expected):
    assert read_qrels([{"qid": "q", "pid": value, "label": np.True_}]) == {"q": {expected: 1}}
    assert read_qrels({"q": {value: 1}}) == {"q": {expected: 1}}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"query": "tea", "pid": 2.0**60, "text": "a"}], "row 1: the passage_id .* may have lost digits"),
        ([{"query": "tea", "text": object()}], "row 1: the passage is of the type object"),
        ([{"query": "tea", "text": b"\xff"}], "row 1: the passage is .* not UTF-8"),
        ([{"query": "tea", "text": "a"}, {"query": pd.NaT, "text": "b"}], "row 2: the query is empty"),
        ([("tea", "Steep it", 1)], "row 1: .* is not a dict"),
        ({"query": ["tea"], "text": ["a", "b"]}, "all of one length"),
        (pd.DataFrame([["tea", "a", "b"]], columns=["query", "text", "text"]), "two columns are named"),
        ({"corpus": {}, "queries": {}, "labels": {}}, "optionally qrels"),
        ([], "no rows"),
        (7, "not a collection"),
    ],
)
def test_invalid_data_in_memory(data, message):
    with pytest.raises(ResiftError, match=message):
        load(data)


def test_cyclic_value_is_rejected():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ResiftError, match="64 levels"):
        load([{"query": "tea", "positive": cycle}])


def test_dict_of_splits_or_of_columns():
    splits = {"train": list_dicts(PAIRS[:3]), "validation": pd.DataFrame(list_dicts(PAIRS)[2:])}
    assert load(splits, split="dev").queries == {"20": "café"}
    assert load({"query": ["tea"], "passage": ["Steep it"]}).queries == {"q1": "tea"}


def test_dict_of_corpus_queries_and_judgments():
    parts = {"corpus": {7: {"title": "Tea", "text": "Steep it"}}, "queries": {1: "tea"}, "qrels": {1: {7: 2}}}
    assert get_contents(load(parts)) == ([("7", "Tea Steep it")], {"1": "tea"}, {"1": {"7": 2}}, None)
    assert resift.evaluate(parts, {1: {8: 2.0, 7: 1.0}}, "RR").means == {"RR": 0.5}


def test_frames_have_separate_indexes_and_are_not_read_again():
    frames = [pd.DataFrame({"query": ["tea"], "pid": [name], "text": ["tea"]}) for name in "ab"]
    first, second = map(load, frames)
    frames[0]["text"] = "kite"
    assert [list(resift.retrieve(item)["q1"]) for item in (first, second, first)] == [["a"], ["b"], ["a"]]


def test_core_install_reads_dicts_and_names_the_extra(tmp_path):
    script = """
import sys
sys.modules.update(pyarrow=None, python_calamine=None, pandas=None)
import resift
print(resift.load([{"query": "tea", "passage": "Steep it"}]).queries)
for path in sys.argv[1:]:
    try:
        resift.load(path)
    except resift.ResiftError as error:
        print(error)
"""
    paths = [write_table(tmp_path / name, PAIRS) for name in ("a.parquet", "a.xlsx")]
    result = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert result.stdout.startswith("{'q1': 'tea'}"), result.stderr
    assert result.stdout.count('pip install "resift[formats]"') == 2
