"""What `run` puts in its report. tests/reporting tests the page."""

import pytest

import resift
from resift import ResiftError
from resift.pipeline import reranking

pytest.importorskip("ir_measures")

LONG_PASSAGE = "the north wind " * 20 + "green tea"


@pytest.fixture
def table(tmp_path):
    rows = [
        f"tea,{text},{rank},{int(rank == 2)}" for rank, text in enumerate(["kite", LONG_PASSAGE, *"abcde"], 1)
    ]
    (tmp_path / "pairs.csv").write_text("\n".join(["query,passage,rank,label", *rows]))
    return tmp_path / "pairs.csv"


def test_a_resumed_run_reports_its_best_windows_and_depths(table, tiny_model, tmp_path, monkeypatch):
    reranker = resift.Reranker(tiny_model, precision="fp32", max_length=24)
    [hit] = reranker.rerank("tea", [LONG_PASSAGE])
    arguments = {"output": tmp_path / "out.trec", "model": reranker, "report": tmp_path / "out.html"}
    with monkeypatch.context() as patch:
        patch.setattr(reranking, "save_run_and_record", None)
        with pytest.raises(TypeError):
            resift.run(table, **arguments)
    reports = []
    monkeypatch.setattr("resift.pipeline.scoring.score_chunk", None)
    monkeypatch.setattr(reranking, "write_report", lambda path, report: reports.append(report))
    means = resift.run(table, measures="RR", **arguments).comparison.means

    [report] = reports
    [spans] = report.spans.values()
    assert list(spans.values()) == [hit.span]
    first, middle, last = report.latency.points
    assert (first.quality, middle.label, last.label) == (0.5, "depth 5", "depth 7")
    assert (last.quality, last.is_selected) == (means["re-ranked"]["RR"], True)


def test_a_report_needs_judgments(tmp_path):
    (tmp_path / "pairs.csv").write_text("query,passage,rank\ntea,green tea,1\n")
    with pytest.raises(ResiftError, match="--report needs judgments"):
        resift.run(tmp_path / "pairs.csv", model=tmp_path / "absent", report=tmp_path / "out.html")
