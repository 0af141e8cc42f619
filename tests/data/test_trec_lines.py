"""Ids with spaces, and the variants of line-based runs and judgments."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_files import get_contents

import resift
from resift.data.options import TableOptions
from resift.data.trec import read_qrels, read_run, write_run
from resift.data.trec_lines import BEIR_HEADER, format_qrels_line, parse_qrels_lines

QUERIES = {"Audit Rights": "audit", '"as-is" clause': "warranty", "Section 0": "fee"}
CORPUS = {"doc 1": "audit", "doc%201": "warranty audit", "doc\xa02": "fee"}
QRELS = (
    'query-id\tcorpus-id\tscore\nAudit Rights\tdoc 1\t1\n"""as-is"" clause"\tdoc%201\t1\n'
    "Section 0\tdoc\xa02\t1\n"
)


@pytest.fixture
def spaced_collection(write_files):
    files = {
        f"data/{name}.jsonl": "".join(
            json.dumps({"_id": key, "text": text}) + "\n" for key, text in texts.items()
        )
        for name, texts in (("corpus", CORPUS), ("queries", QUERIES))
    }
    return write_files(files | {"data/qrels/test.tsv": QRELS}) / "data"


@pytest.mark.parametrize("name", ["bm25.trec", "bm25.csv"])
def test_ids_with_spaces_survive_retrieve_eval_and_convert(spaced_collection, tmp_path, name):
    for _ in range(2):  # The second call must recognize the file as its own.
        run = resift.retrieve(spaced_collection, output=tmp_path / name)
    assert read_run(tmp_path / name) == run
    assert resift.evaluate(spaced_collection / "qrels/test.tsv", tmp_path / name, "R@2").means == {"R@2": 1}
    resift.convert(spaced_collection, tmp_path / "converted", candidates=tmp_path / name)
    qrels = {query_id: {passage_id: 1} for query_id, passage_id in zip(QUERIES, CORPUS, strict=True)}
    assert get_contents(resift.load(tmp_path / "converted")) == (list(CORPUS.items()), QUERIES, qrels, run)


def test_ids_with_spaces_survive_run(spaced_collection, tmp_path, tiny_model):
    result = resift.run(
        spaced_collection, model=resift.Reranker(tiny_model, precision="fp32"), output=tmp_path / "out.trec"
    )
    assert read_run(tmp_path / "out.trec") == result.run
    assert resift.evaluate(spaced_collection, tmp_path / "out.trec", "R@2").means == {"R@2": 1}


def test_escaped_lines_keep_six_fields_and_others_are_unchanged(tmp_path):
    write_run({"q": {"a b%": 2, "a%20b": 1}}, tmp_path / "a.trec")
    assert (
        tmp_path / "a.trec"
    ).read_text() == "q Q0 a%20b%25 1 2.0 resift-escaped\nq Q0 a%20b 2 1.0 resift\n"


IDS = st.text('a0 "#', min_size=1, max_size=5).filter(lambda text: text == text.strip())


@given(IDS, IDS)
def test_judgment_round_trips(query_id, passage_id):
    lines = ["\t".join(BEIR_HEADER), format_qrels_line(query_id, passage_id, 2)]
    assert parse_qrels_lines("a", lines, TableOptions()) == {query_id: {passage_id: 2}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("q 1\ta b\t2\nq 1\tc\t\n", {"q 1": {"a b": 2}}),
        ("q 1\ta b\t2\t\t\nq 1\tc\t0\t\n", {"q 1": {"a b": 2, "c": 0}}),
        ("q\t\t0\ta\t1\nq\t\t0 b\t1\n", {"q": {"a": 1, "b": 1}}),
        ("q\tc\t\nq\ta\tnot bad\n", {"q": {"a": 1}}),
        ("q 1\t0\ta b\t2\n", {"q 1": {"a b": 2}}),
        ("q 0\ta\t2\nq\t0 b\t1\nq\t0\tc 0\nq\t0\td\t1 note\n", {"q": {"a": 2, "b": 1, "c": 0, "d": 1}}),
        ("q\t0\t2\t\nq\ta\t1\t\n", {"q": {"0": 2, "a": 1}}),
    ],
)
def test_tab_separated_judgments(write_files, text, expected):
    assert read_qrels(write_files({"qrels": text}) / "qrels", label_map={"Not bad": 1}) == expected


@pytest.mark.parametrize(
    "text",
    [
        "q 1\tQ0\ta b\t1\t-1\tmy run\nq 1\tQ0\tc\t2\t-2\tx\n",
        "q 1\ta b\t1\nq 1\tc\t2\n",
        "qid;pid;score\rq 1;a b;-1,0\rq 1;c;-2e+00",
    ],
)
def test_runs_with_spaces_in_ids(write_files, text):
    assert read_run(write_files({"run": text}) / "run") == {"q 1": {"a b": -1, "c": -2}}


def test_empty_id_between_tabs_is_not_filled_by_another_word(write_files):
    with pytest.raises(resift.ResiftError, match="line 2: cannot read"):
        read_qrels(write_files({"qrels": "q\ta\t1\nGrand Total\t\t1\n"}) / "qrels")


def test_ranks_written_as_floats(write_files):
    assert read_run(write_files({"run": "q a 1e+00\nq b 2,0\n"}) / "run") == {"q": {"a": -1, "b": -2}}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_applies_to_runs_unless_resift_wrote_them(write_files, encoding):
    rows = "qid,query,pid,passage,label,rank\r\nthé,tea,é,tea,1,1\r\n"
    directory = write_files({"a.csv": rows.encode(encoding)})
    for name in ("own.csv", "own.txt"):
        resift.retrieve(directory / "a.csv", output=directory / name, encoding=encoding)
    for name in ("a.csv", "own.csv", "own.txt"):
        assert resift.evaluate(directory / "a.csv", directory / name, "RR", encoding=encoding).means == {
            "RR": 1
        }
