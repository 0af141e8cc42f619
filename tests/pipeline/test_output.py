import csv
import json
import os
import shutil
from pathlib import Path

import pytest

import resift
from resift import ResiftError
from resift.data.trec import read_run
from resift.fileio import atomic_write
from resift.outputs import lock_output
from resift.pipeline.demo import COLLECTION


@pytest.fixture(scope="module")
def reranker(tiny_model):
    return resift.Reranker(tiny_model, precision="fp32")


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(COLLECTION, tmp_path / "data")


@pytest.mark.parametrize("name", ["corpus.jsonl", "qrels/test.tsv", "collection"])
def test_a_run_and_its_record_replace_no_file_of_the_collection(data, name):
    with pytest.raises(ResiftError, match="part of the input"):
        resift.run(data, data / name, model=data / "no-model", overwrite=True)


def test_an_output_replaces_no_file_of_the_model(toy, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    for output in (model / "config.json", model / "config"):
        with pytest.raises(ResiftError, match="part of the input"):
            resift.run(toy, output, model=model, overwrite=True)
    with pytest.raises(ResiftError, match="part of the input"):
        resift.sample(toy, model / "config.json", teacher=str(model), overwrite=True)
    assert (model / "config.json").read_bytes() == (tiny_model / "config.json").read_bytes()


def test_the_first_stage_of_the_collection_is_kept_if_other_candidates_are_given(toy, tmp_path):
    data = shutil.copytree(toy, tmp_path / "data")
    first_stage = resift.retrieve(data, 2, output=data / "first.trec")
    (data / "collection.json").write_text('{"candidates": "first.trec"}')
    for source in (data, resift.load(data)):
        with pytest.raises(ResiftError, match=r"the input .*first\.trec"):
            resift.run(source, data / "first.trec", candidates=first_stage, model=data / "no-model")


def test_a_tilde_in_the_output_is_expanded(data, tmp_path, reranker, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(data)
    assert resift.retrieve(data, output="~/bm25.trec") == read_run(tmp_path / "bm25.trec")
    assert resift.run(data, "~/out.trec", model=reranker, depth=1).run == read_run(tmp_path / "out.trec")


def test_a_table_is_not_replaced_by_its_run(tmp_path):
    table = tmp_path / "faq.csv"
    table.write_text("question,answer\nkite,red kite\n")
    with pytest.raises(ResiftError, match="the input"):
        resift.retrieve(table, output=table, overwrite=True)


def test_a_pipe_is_not_replaced_by_a_file(data, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ResiftError, match="not a regular file"):
        resift.retrieve(data, output=tmp_path / "pipe")


@pytest.mark.parametrize("name", ["out.trec", "out.trec.gz", "out.csv"])
def test_an_earlier_output_is_replaced(data, reranker, name):
    resift.retrieve(data, output=data / name)
    resift.run(data, data / name, model=reranker, depth=1)
    assert resift.run(data, data / name, model=reranker, depth=2).run == read_run(data / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("out.trec", "Notes on resift\n"),
        ("out.trec", "q1\tQ0\td1\t1\t-2.5e-3\tanserini\n"),
        ("out.trec", "q1 Q0 d1 1 2.5 resift\nMy notes on this run\n"),
        ("out.trec", "query,passage,label\nkite,red kite,1\n"),
        ("out.trec.gz", "not gzip"),
        ("out.csv", "query_id,query,rank,score,passage_id,passage,label\nq1,kite,1,2.5,d1,red kite,1\n"),
        ("out.trec.json", json.dumps({"resift": "0.1.0", "version": 1, "kept": "trained"})),
        ("out.trec.json", "[1, 2]"),
        ("out.trec.partial", "half of a download"),
        ("out.trec.partial", '\n{"version": 1, "key": "mine"}'),
    ],
)
def test_a_foreign_file_needs_overwrite(data, tmp_path, reranker, name, content):
    path = tmp_path / name
    path.write_text(content)
    output = tmp_path / name.removesuffix(".json").removesuffix(".partial")
    with pytest.raises(ResiftError, match=f"{name} is not a .*--overwrite"):
        resift.run(data, output, model=data / "no-model")
    assert path.read_text() == content
    assert set(tmp_path.iterdir()) == {data, path}
    assert resift.run(data, output, model=reranker, depth=1, overwrite=True).run == read_run(output)


def test_retrieve_replaces_a_foreign_run_only_with_overwrite(data, tmp_path):
    (output := tmp_path / "other.trec").write_text("q1 Q0 d1 1 2.5 anserini\n")
    with pytest.raises(ResiftError, match="--overwrite"):
        resift.retrieve(data, output=output)
    assert resift.retrieve(data, output=output, overwrite=True) == read_run(output)


@pytest.mark.parametrize("name", ["run.trec", "run.csv", "bm25.trec"])
def test_an_output_of_the_previous_release_is_replaced(data, tmp_path, reranker, name):
    for path in (Path(__file__).parents[1] / "formats/0.1.0").glob(f"{name}*"):
        shutil.copy(path, tmp_path)
    assert (tmp_path / name).exists()
    assert resift.run(data, tmp_path / name, model=reranker, depth=1).run == read_run(tmp_path / name)


def test_retrieve_removes_the_record_of_the_run_that_it_replaces(data, tmp_path, reranker):
    resift.run(data, tmp_path / "out.trec", model=reranker, depth=1)
    resift.retrieve(data, output=tmp_path / "out.trec")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "out.trec"]


@pytest.mark.parametrize("command", ["run", "retrieve"])
def test_a_second_process_on_one_output_is_refused(data, tmp_path, cli, command):
    with lock_output(tmp_path / "out.trec"):
        process = cli(command, data, "-o", tmp_path / "out.trec", "--overwrite")
    assert (process.returncode, "Another process" in process.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == [data]


def test_the_output_is_locked_while_scoring(data, tmp_path, reranker, monkeypatch):
    def score_tasks(*_):
        resift.run(data, tmp_path / "out.trec", model=data / "no-model")

    monkeypatch.setattr("resift.pipeline.reranking.score_tasks", score_tasks)
    with pytest.raises(ResiftError, match="Another process"):
        resift.run(data, tmp_path / "out.trec", model=reranker)


@pytest.mark.parametrize("passage_id", ["-Ab3", "=1+1", "@x", "'-Ab3"])
def test_an_id_that_looks_like_a_formula_survives_a_csv_run(tmp_path, reranker, passage_id):
    table = tmp_path / "in.csv"
    table.write_text(f"query_id,query,passage_id,passage,rank,label\n-q,kite,{passage_id},red kite,1,1\n")
    resift.run(table, tmp_path / "out.csv", model=reranker)
    assert resift.evaluate(table, tmp_path / "out.csv", "nDCG@10").means == {"nDCG@10": 1}
    [row] = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (row["query_id"], row["passage_id"]) == ("'-q", f"'{passage_id}")


def test_a_csv_has_the_texts_as_text_and_reads_back_as_a_run(tmp_path, reranker):
    (table := tmp_path / "in.csv").write_text('query,passage,rank\nkite,"=1+1, red\nkite",1\nkite,tea,2\n')
    for _ in range(2):
        result = resift.run(table, tmp_path / "out.csv", model=reranker)
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["passage"] for row in rows} == {"'=1+1, red\nkite", "tea"}
    assert [(row["query"], row["rank"]) for row in rows] == [("kite", "1"), ("kite", "2")]
    assert read_run(tmp_path / "out.csv") == result.run


def test_a_run_given_as_the_collection_is_named_as_one(data, tmp_path):
    resift.retrieve(data, output=tmp_path / "bm25.trec")
    with pytest.raises(ResiftError, match="--candidates"):
        resift.load(tmp_path / "bm25.trec")


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="no such device")
def test_a_full_disk_is_reported_with_the_output(tmp_path):
    with pytest.raises(OSError, match=r"No space.*out\.trec"), atomic_write(tmp_path / "out.trec"):
        Path("/dev/full").write_text("run")


@pytest.fixture
def partly_judged_table(tmp_path):
    path = tmp_path / "in.csv"
    path.write_text("query,passage,rank,label\nkite,green tea,1,0\nkite,lamp,2,\nkite,red kite,3,2\n")
    return path


def test_a_csv_has_the_label_and_the_first_stage_rank(partly_judged_table, tmp_path, reranker):
    result = resift.run(partly_judged_table, tmp_path / "out.csv", model=reranker)
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert {row["passage"]: (row["label"], row["first_stage_rank"]) for row in rows} == {
        "green tea": ("0", "1"),
        "lamp": ("", "2"),
        "red kite": ("2", "3"),
    }
    assert read_run(tmp_path / "out.csv") == result.run
    assert resift.load(tmp_path / "out.csv").qrels == resift.load(partly_judged_table).qrels


def test_a_csv_is_replaced_unless_its_labels_were_edited(partly_judged_table, data, tmp_path, reranker):
    output = tmp_path / "out.csv"
    resift.run(data, output, model=reranker, depth=1)
    resift.run(partly_judged_table, output, model=reranker)
    output.write_text(edited := output.read_text().replace("lamp,,2", "lamp,1,2"))
    with pytest.raises(ResiftError, match=r"out\.csv is not a .*--overwrite"):
        resift.run(partly_judged_table, output, model=reranker)
    assert output.read_text() == edited


@pytest.mark.parametrize(("keyword", "name"), [("report", "first.html"), ("plot", "first.svg")])
def test_a_report_or_plot_replaces_no_input_of_the_collection(data, tmp_path, keyword, name):
    resift.retrieve(data, 2, output=data / name)
    (data / "collection.json").write_text(json.dumps({"candidates": name}))
    with pytest.raises(ResiftError, match=f"the input .*{name}"):
        resift.run(data, model=data / "no-model", overwrite=True, **{keyword: data / name})
