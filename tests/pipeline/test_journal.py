import json
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import resift
from resift.data.trec import read_run
from resift.pipeline.journal import TaskScores, append_entries, claim_journal, read_entries

RELEASE = Path(__file__).parents[1] / "formats/0.1.0"


@pytest.fixture
def resume_run(tmp_path, monkeypatch, caplog):
    """Finishes the run that 0.1.0 left unfinished, and checks it against the one that it finished."""
    pytest.importorskip("ir_measures")
    for name in ("collection", "start"):
        shutil.copytree(RELEASE / name, tmp_path / name)
    shutil.copy(RELEASE / "stopped.trec.partial", tmp_path)
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "resift")

    def finish_run(executor=None):
        reranker = resift.Reranker("start", precision="fp32")
        run = resift.run("collection", "stopped.trec", model=reranker, fuse=True, executor=executor).run
        expected = read_run(RELEASE / "run.trec")
        assert run == {query_id: pytest.approx(hits, abs=1e-2) for query_id, hits in expected.items()}

    return finish_run


def test_scores_of_the_previous_release_are_reused(resume_run, caplog):
    resume_run()
    assert "12 of 12 queries were already scored" in caplog.text


def test_scores_that_the_previous_release_got_wrong_are_not_reused(resume_run, caplog):
    journal = Path("stopped.trec.partial")
    entries = [json.loads(line) for line in journal.read_text().splitlines() if line.endswith("}}")]
    for entry in entries:  # As for a model whose two labels were read in the wrong order.
        entry["scored"]["logits"] = {key: -logit for key, logit in entry["scored"]["logits"].items()}
    journal.write_text("".join(f"\n{json.dumps(entry)}" for entry in entries))
    with ProcessPoolExecutor(1) as executor:
        resume_run(executor)
    assert "scores of 12 queries were not used" in caplog.text


def test_a_journal_that_is_truncated_anywhere_is_still_recognized(tmp_path):
    journal = tmp_path / "out.partial"
    scores = TaskScores({"a": 1.5}, 0, 0.1)
    append_entries(journal, [("0123456789abcdef" * 2, scores)])
    content = journal.read_bytes()
    for length in range(1, len(content) + 1):
        journal.write_bytes(content[:length])
        assert claim_journal(tmp_path / "out").read_bytes() == content[:length]
    assert [entry.scores for entry in read_entries(journal).values()] == [scores]
