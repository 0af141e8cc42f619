import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resift import ResiftError
from resift.data.trec import rank_passages, read_qrels, read_run, write_run

IDS = st.text("aB02é中-'\" \t\n#%\xa0", min_size=1, max_size=4)
SCORES = st.floats(allow_nan=False, allow_infinity=False)


@pytest.fixture
def write_input(write_files):
    return lambda text: write_files({"input.txt": text}) / "input.txt"


def test_ties_order_by_id_descending():
    assert rank_passages({"10": 1.0, "top": 2.0, "9": 1.0, "b": 1.0}) == ["top", "b", "9", "10"]


def test_run_may_have_comments_extra_fields_repeats_and_mixed_queries(write_input):
    text = "\ufeff# a b\r\nq1 Q0 a 9 1.5 t more\r\n\r\nq2\tQ0\tb\t1\t-2e3\tt\n"
    text += "#q2\nq1 Q0 c 1 1 t\nq1 Q0 a 2 1.50 t"
    assert read_run(write_input(text)) == {"q1": {"a": 1.5, "c": 1.0}, "q2": {"b": -2000.0}}


def test_carriage_returns_end_lines(write_input):
    assert read_run(write_input("q Q0 a 1 2 t\rq Q0 b 2 1 t")) == {"q": {"a": 2, "b": 1}}
    assert read_qrels(write_input("q 0 a 1\rq 0 b 0")) == {"q": {"a": 1, "b": 0}}


def test_ms_marco_run_orders_by_rank(write_input):
    assert rank_passages(read_run(write_input("q\tc\t10\nq\ta\t1\nq\tb\t2\n"))["q"]) == ["a", "b", "c"]


@pytest.mark.parametrize(
    "text",
    ["# note\nq 0 a 2\nq 0 b -1 extra\nq 0 a 2\n", "query-id\tcorpus-id\tscore\r\nq\ta\t2.0\r\nq\tb\t-1\r\n"],
)
def test_judgments_in_both_layouts(write_input, text):
    assert read_qrels(write_input(text)) == {"q": {"a": 2, "b": -1}}


@pytest.mark.parametrize(
    ("read_file", "text", "message"),
    [
        (read_run, "q Q0 a 1 1 t\n\nq Q0 a 2 0.5 t", "line 3: query 'q', passage 'a' came earlier"),
        (read_run, "q Q0 a 1 nan t", "line 1: query 'q', passage 'a' has the score nan"),
        (read_run, "q Q0 a 1 1,5 t", "line 1: cannot read"),
        (read_run, "q Q0 a 1 1 t\nq b 2", "line 2: cannot read"),
        (read_run, "q a 0.75", "line 1: cannot read"),
        (read_run, "q 0 a 1", "line 1: cannot read"),
        (read_run, "# nothing", "has no hits"),
        (read_qrels, "q 0 a 1\nq 0 a 0", "line 2: the pair has the label 0, and 1 earlier"),
        (read_qrels, "q 0 a 1 3.5 t", "line 1: .* is a line of a run"),
        (read_run, "query-id\tcorpus-id\tscore\nq\ta\t1", "line 1: this is the header of judgments"),
        (read_run, "q a 20\nq b 19", "has no ranks"),
        (read_run, "q a 1\nq b 1", "has no ranks"),
        (read_run, "qid;pid;score\nq;a;1,500", "line 2: the score is '1,500'"),
        (read_run, "qid,pid,score\nq,a,inf", "line 2: the score is 'inf'"),
        (read_run, "qid,pid,score\nq,,1", "line 2: the passage_id is empty"),
        (read_qrels, "q 0 a 0.5", "line 1: cannot read"),
        (read_qrels, "q 0 a 1\nq 0 7", "line 2: cannot read"),
        (read_qrels, "q Q0 a 1 3.5 t", "line 1: .* is a line of a run"),
    ],
)
def test_malformed_line_error_names_line(write_input, read_file, text, message):
    with pytest.raises(ResiftError, match=rf"input\.txt.*{message}"):
        read_file(write_input(text))


@given(st.dictionaries(IDS, st.dictionaries(IDS, SCORES, min_size=1), min_size=1))
def test_run_round_trips(tmp_path_factory, run):
    path = tmp_path_factory.getbasetemp() / "round-trip.trec"
    write_run(run, path)
    assert read_run(path) == run


def test_run_is_written_in_rank_order_and_gzipped_on_request(tmp_path):
    write_run({"q": {"a": 18.0, "b": 20.0}}, tmp_path / "run.gz")
    assert gzip.decompress((tmp_path / "run.gz").read_bytes()).decode().splitlines() == [
        "q Q0 b 1 20.0 resift",
        "q Q0 a 2 18.0 resift",
    ]


@pytest.mark.parametrize("run", [{"q": {"": 1.0}}, {"": {"a": 1.0}}])
def test_empty_ids_are_not_written(tmp_path, run):
    with pytest.raises(ResiftError, match="id"):
        write_run(run, tmp_path / "run.trec")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run.csv", "queryId,rank,docId,score\nq,2,b,-2\nq,9,a,-1.0\n"),
        ("run.tsv", "Doc ID\tQuery ID\tRank\nb\tq\t2\na\tq\t1\n"),
        ("run.jsonl", '{"qid": "q", "pid": "a", "score": -1}\n{"qid": "q", "pid": "b", "score": -2}'),
        ("run.json", "q Q0 a 1 -1 t\nq Q0 b 2 -2 t"),
        ("run.csv", "q Q0 a 1 -1 t\nq Q0 b 2 -2 t"),
        ("run.tsv", "#qid\tQ0\tdocid\trank\tscore\nq\tQ0\ta\t1\t-1\nq\tQ0\tb\t2\t-2"),
    ],
)
def test_run_format_is_detected_from_content(write_files, name, content):
    assert read_run(write_files({name: content}) / name) == {"q": {"a": -1, "b": -2}}


@pytest.mark.parametrize(
    "header", ["query_id\tdoc_id\tjudge\tlabel", '"qid"\t"pid"\t"note"\t"score"', "qid,pid,rank,is_relevant"]
)
def test_judgments_are_read_by_the_names_of_their_columns(write_input, header):
    row = "q,a,7,2" if "," in header else "q\ta\t7\t2"
    assert read_qrels(write_input(f"{header}\n{row}\n")) == {"q": {"a": 2}}


def test_grades_in_a_dict_become_python_integers():
    qrels = read_qrels({"q": {"a": np.int64(2), "b": 1.0, "c": True}})
    assert repr(qrels) == "{'q': {'a': 2, 'b': 1, 'c': 1}}"
    with pytest.raises(ResiftError, match=r"passage 'a' has the grade 0\.5"):
        read_qrels({"q": {"a": 0.5}})
