import json
import random
import shutil
import signal
import subprocess
import sys

import pytest

import resift
from resift import ResiftError
from resift.data.trec import rank_passages, read_run, write_run
from resift.pipeline.demo import COLLECTION

pytest.importorskip("ir_measures")

KILL_AFTER_FIRST_CHUNK_SCRIPT = """
import os, signal
from resift.cli.app import main
from resift.pipeline import journal, scoring

def append_and_kill(*args):
    journal.append_entries(*args)
    os.kill(os.getpid(), signal.SIGKILL)

scoring.append_entries = append_and_kill
scoring._MIN_CHUNK_PAIRS = 8
main()
"""


@pytest.fixture(scope="module")
def reranker(tiny_model):
    return resift.Reranker(tiny_model, precision="fp32")


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(COLLECTION, tmp_path / "data")


def write_qrels(path, qrels):
    lines = [f"{q}\t{p}\t{grade}\n" for q, grades in qrels.items() for p, grade in grades.items()]
    path.write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))


def test_the_run_file_its_record_and_the_report_agree(data, reranker, tmp_path):
    output = tmp_path / "new" / "out.trec"
    result = resift.run(data, output, model=reranker, depth=3)
    record = json.loads(output.with_name("out.trec.json").read_text())
    assert sorted(path.name for path in output.parent.iterdir()) == ["out.trec", "out.trec.json"]
    assert read_run(output) == result.run
    assert list(record["means"]) == ["first stage", "re-ranked", "ceiling"]
    assert (
        record["means"]["re-ranked"]
        == resift.evaluate(data / "qrels/test.tsv", output, relevance_level=2).means
    )
    assert (record["version"], record["settings"]["depth"], record["work"]["pairs"]) == (1, 3, 30)
    assert record["settings"]["model"]["fingerprint"] == reranker.info.fingerprint
    assert rank_passages(result.run["onions"])[3:] == rank_passages(result.first_stage["onions"])[3:] != []


def test_a_passage_that_the_first_stage_missed_lowers_the_ceiling(data, reranker):
    write_qrels(data / "qrels/test.tsv", {"sky": {"sky-1": 2, "sky-3": 2}})
    result = resift.run(data, model=reranker, candidates={"sky": {"sky-2": 2.0, "sky-1": 1.0}})
    assert set(result.run["sky"]) == {"sky-1", "sky-2"}
    ceiling = result.comparison.means["ceiling"]
    assert (ceiling["nDCG@10"], ceiling["AP"]) == pytest.approx((0.6131, 0.5), abs=5e-5)


def test_a_query_without_candidates_counts_as_zero(data, reranker, caplog):
    result = resift.run(data, model=reranker, candidates={"sky": {"sky-1": 1.0}}, measures="RR")
    assert result.comparison.means["re-ranked"] == {"RR": 0.1}
    assert "9 of 10" in caplog.text


def test_without_judgments_it_still_re_ranks(data, reranker, caplog):
    shutil.rmtree(data / "qrels")
    result = resift.run(data, model=reranker)
    assert (len(result.run), result.to_dict()["means"]) == (10, {})
    assert "No query is judged" in caplog.text


def test_without_ir_measures_it_still_re_ranks(data, reranker, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "ir_measures", None)
    assert "10 queries" in str(resift.run(data, model=reranker))
    assert "Linux ARM" in caplog.text


def test_held_out_queries_are_ranked_but_not_reported(data, reranker):
    result = resift.run(data, model=reranker, fuse=True, sweep_depth=True)
    assert result.tuning.source == "held-out"
    assert sorted(result.tuning.queries + result.comparison.queries) == sorted(result.run)
    assert result.tuning.sweep[0].reported == result.comparison.means["first stage"]["nDCG@10"]
    assert result.tuning.sweep[-1].reported == result.comparison.means["fused"]["nDCG@10"]
    assert result.run == resift.run(data, model=reranker, fuse_weight=result.settings.fuse_weight).run


@pytest.mark.parametrize("dev", [[], ["onions", "bread", "sky", "eggs"]])
def test_the_reported_judgments_never_change_a_choice(data, reranker, dev):
    qrels = resift.load(data).qrels
    if dev:
        # "eggs" is in both splits.
        write_qrels(data / "qrels/dev.tsv", {query: qrels[query] for query in dev})
        qrels = {query: grades for query, grades in qrels.items() if query not in dev[:3]}
        write_qrels(data / "qrels/test.tsv", qrels)
    first = resift.run(data, model=reranker, fuse=True, sweep_depth=True)
    first_stage_qrels = {
        query: {rank_passages(first.first_stage[query])[0]: 2} for query in first.comparison.queries
    }
    write_qrels(data / "qrels/test.tsv", qrels | first_stage_qrels)
    second = resift.run(data, model=reranker, fuse=True, sweep_depth=True)

    assert second.comparison.means["first stage"]["nDCG@10"] == 1
    assert second.settings.fuse_weight == first.settings.fuse_weight
    assert [row.tuning for row in second.tuning.sweep] == [row.tuning for row in first.tuning.sweep]
    assert second.tuning.recommended_depth == first.tuning.recommended_depth
    assert not dev or (first.tuning.source, sorted(first.tuning.queries)) == ("dev", sorted(dev[:3]))


def test_candidates_without_dev_queries_fall_back_to_holding_out(data, reranker):
    write_qrels(data / "qrels/dev.tsv", {"sky": {"sky-1": 2}})
    write_qrels(data / "qrels/test.tsv", {"eggs": {"eggs-1": 2}, "bees": {"bees-1": 2}})
    candidates = {"eggs": {"eggs-1": 1.0}, "bees": {"bees-1": 1.0}}
    assert resift.run(data, model=reranker, candidates=candidates, fuse=True).tuning.source == "held-out"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 0}, "depth=0"),
        ({"depth": 2.5}, "depth=2.5"),
        ({"min_score": 2}, "min_score=2"),
        ({"report": "first.trec"}, "must end in .html"),
        ({"cascade": True, "top_k": 0}, "top_k=0"),
        ({"measures": ["nope"]}, "'nope' is unknown"),
        ({"fuse_weight": 1.5}, "from 0 to 1"),
        ({"fuse": True, "fuse_weight": 0.5}, "one of them"),
        ({"output": "data"}, "not a regular file"),
        ({"output": "first.trec/out"}, "Cannot write"),
        ({"output": "first.trec", "candidates": "first.trec"}, "the input first.trec"),
        ({"candidates": {"sky": {"absent": 1.0}}}, "'absent' is not in"),
        ({"candidates": {"sky": {"sky-1": float("nan")}}}, "'sky-1' has nan"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(data, monkeypatch, options, message):
    monkeypatch.chdir(data.parent)
    write_run({"sky": {"sky-1": 1.0}}, "first.trec")
    with pytest.raises(ResiftError, match=message):
        resift.run(data, model=data / "no-model", **options)


def test_a_killed_run_resumes_to_the_same_result(data, reranker, tiny_model, tmp_path, caplog):
    rng = random.Random(0)
    words = (data / "corpus.jsonl").read_text().split()
    queries = [{"_id": f"q{i}", "text": " ".join(rng.sample(words, 12))} for i in range(12)]
    (data / "queries.jsonl").write_text("\n".join(map(json.dumps, queries)))
    shutil.rmtree(data / "qrels")
    output = tmp_path / "out.trec"
    journal = tmp_path / "out.trec.partial"
    args = ["run", data, "-o", output, "--model", tiny_model, "--precision", "fp32"]

    process = subprocess.run([sys.executable, "-c", KILL_AFTER_FIRST_CHUNK_SCRIPT, *args], check=False)
    assert (process.returncode, journal.exists(), output.exists()) == (-signal.SIGKILL, True, False)

    caplog.set_level("INFO", "resift")
    resift.run(data, output, model=reranker)
    assert "Resuming" in caplog.text and "were already scored" in caplog.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "out.trec", "out.trec.json"]
    assert read_run(output) == {
        q: pytest.approx(hits, abs=1e-4) for q, hits in resift.run(data, model=reranker).run.items()
    }


def test_a_loaded_collection_runs_like_its_directory(data, reranker):
    write_qrels(data / "qrels/dev.tsv", {"sky": {"sky-1": 2}})
    write_qrels(data / "qrels/test.tsv", {"eggs": {"eggs-1": 2}, "bees": {"bees-1": 2}})
    loaded, by_path = (resift.run(source, model=reranker, fuse=True) for source in (resift.load(data), data))
    assert (loaded.run, loaded.tuning) == (by_path.run, by_path.tuning)
    assert (loaded.tuning.source, loaded.settings.data) == ("dev", "data")

    dev = resift.load(data, split="dev")
    result = resift.run(dev, model=reranker, candidates=resift.retrieve(dev, 2))
    assert (result.settings.split, len(result.run["sky"])) == ("dev", 2)


@pytest.mark.parametrize(("dev_hits", "source"), [({}, "held-out"), ({"sky": {"sky-1": 1.0}}, "dev")])
def test_nothing_is_tuned_on_another_first_stage(data, reranker, dev_hits, source):
    write_qrels(data / "qrels/validation.tsv", {"sky": {"sky-1": 2}, "bread": {"bread-1": 2}})
    write_qrels(data / "qrels/test.tsv", {"eggs": {"eggs-1": 2}, "bees": {"bees-1": 2}})
    write_run({"eggs": {"eggs-1": 1.0}, "bees": {"bees-1": 1.0}} | dev_hits, data / "first.trec")
    (data / "collection.json").write_text('{"candidates": "first.trec"}')
    tuning = resift.run(data, model=reranker, fuse=True).tuning
    assert (tuning.source, len(tuning.queries)) == (source, 1)


@pytest.mark.parametrize("passage", ["text", "query"], ids=["no match", "equal match"])
def test_ids_that_follow_the_labels_do_not_order_tied_candidates(reranker, tmp_path, passage):
    rows = [f"query {q},{q}-{label},{passage} x{label},{label}\n" for q in range(100) for label in (0, 1)]
    (tmp_path / "pairs.csv").write_text("query,passage_id,passage,label\n" + "".join(rows))
    result = resift.run(tmp_path / "pairs.csv", model=reranker, measures="P@1")
    assert 0.35 < result.comparison.means["first stage"]["P@1"] < 0.65
    with pytest.raises(ResiftError, match=r"--fuse.*no rank or score"):
        resift.run(tmp_path / "pairs.csv", model=reranker, fuse=True)


def test_bm25_orders_candidates_that_have_no_order(reranker, tmp_path):
    rows = [f"green tea,x{n},kite number {n},0\n" for n in range(20)]
    rows[7:7] = ["green tea,a,black tea,0\n", "green tea,b,green tea,1\n"]
    (tmp_path / "pairs.csv").write_text("query,passage_id,passage,label\n" + "".join(rows))
    result = resift.run(tmp_path / "pairs.csv", model=reranker, depth=2, measures="RR")
    [hits] = result.first_stage.values()
    [reranked] = result.run.values()
    assert (rank_passages(hits)[:2], set(rank_passages(reranked)[:2]), len(reranked)) == (
        ["b", "a"],
        {"a", "b"},
        22,
    )
    assert result.comparison.means["first stage"] == {"RR": 1}
    assert result.to_dict()["settings"]["ordered_by_bm25"]
    assert "against BM25 order" in str(result)


def test_a_blank_passage_does_not_stop_the_run(reranker, tmp_path):
    table = tmp_path / "pairs.csv"
    table.write_text("query,passage_id,passage,rank,label\ntea,a,green tea,1,1\ntea,b,,2,0\ntea,c,kite,3,0\n")
    [hits] = resift.run(table, tmp_path / "out.csv", model=reranker).run.values()
    assert hits.keys() >= {"a", "c"}
