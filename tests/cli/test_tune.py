import json
import shutil
from itertools import count

import pytest
from tuned_model import save_tuned_copy

from resift import Reranker
from resift.data.trec import read_run
from resift.pipeline.demo import COLLECTION

pytest.importorskip("ir_measures")


def test_each_model_is_tried_and_the_result_loads(run_command, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("resift.tuning.latency.perf_counter", count(step=0.25).__next__)
    shutil.copytree(tiny_model, tmp_path / "copy")
    flags = ["--model", tiny_model, "--model", "copy", "--max-depth", 2, "--max-length", 32, "-m", "RR"]
    process = run_command("tune", COLLECTION, "-o", "tuned", *flags, "--report", "tuned.html", "--json")
    assert process.returncode == 0, process.stderr
    trials = json.loads(process.stdout)["trials"]
    assert [(trial["model"], trial["p95_ms"]) for trial in trials] == [
        (None, 0),
        (str(tiny_model), 250),
        ("copy", 250),
    ]
    assert "Too few queries" in (tmp_path / "tuned.html").read_text()
    assert "32 tokens" in run_command("info", "--model", "tuned").stdout


def test_a_revision_is_refused_for_several_models(run_command):
    process = run_command(
        "tune", COLLECTION, "-o", "tuned", "--model", "a", "--model", "b", "--revision", "v1"
    )
    assert (process.returncode, "--revision v1" in process.stderr) == (2, True)


def test_run_and_rerank_apply_tuned_settings_unless_a_flag_is_given(run_command, tiny_model, tmp_path):
    reranker = Reranker(tiny_model, precision="fp32")
    save_tuned_copy(reranker, tmp_path / "tuned", depth=2, fuse_weight=0.9, min_score=1e-9)

    def run_collection(*flags):
        process = run_command("run", COLLECTION, "-o", "out.trec", "--model", "tuned", "--json", *flags)
        settings = json.loads(process.stdout)["settings"]
        is_filtered = max(map(len, read_run(tmp_path / "out.trec").values())) == settings["depth"]
        return settings["depth"], settings["fuse_weight"], is_filtered

    assert run_collection() == (2, 0.9, True)
    assert run_collection("--depth", 3, "--fuse-weight", 0.1, "--min-score", 0) == (3, 0.1, False)

    (tmp_path / "passages.txt").write_text("red kite\ngreen tea\nlamp\n")
    (tmp_path / "passages.csv").write_text("passage,score\nred kite,1.5\ngreen tea,0.5\nlamp,7.5\n")

    def rerank_file(name, *flags):
        process = run_command("rerank", "tea", name, "--model", "tuned", "--json", *flags)
        return process.stderr if process.returncode else [hit["text"] for hit in json.loads(process.stdout)]

    assert rerank_file("passages.csv") == ["lamp", "red kite"]
    assert "--fuse-weight 0" in rerank_file("passages.txt")
    assert rerank_file("passages.txt", "--fuse-weight", 0, "--depth", 1, "--min-score", 0) == [
        "red kite",
        "green tea",
        "lamp",
    ]
