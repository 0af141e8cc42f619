from dataclasses import replace

import pytest

from resift import Reranker
from resift.pipeline.scoring import ScoringTask, score_chunk, score_tasks

TASKS = [
    ScoringTask(f"q{i}", f"tea {i}", {"short": "green tea", "long": "tea and cake " * 40}) for i in range(3)
]


@pytest.fixture(scope="module")
def reranker(tiny_model):
    return Reranker(tiny_model, precision="fp32", max_length=32, long="truncate")


def test_each_id_gets_the_logit_of_its_own_text(reranker):
    for task, scored in zip(TASKS, score_chunk(reranker, TASKS), strict=True):
        expected = reranker.logits([(task.query, text) for text in task.passages.values()])
        assert scored.logits == pytest.approx(dict(zip(task.passages, expected, strict=True)), abs=1e-4)
        assert scored.truncated == 1


def test_a_truncated_entry_is_scored_again_and_the_rest_are_kept(reranker, tmp_path):
    journal = tmp_path / "journal"
    first = list(score_tasks(reranker, TASKS, journal))
    journal.write_bytes(journal.read_bytes()[:-9])
    second = list(score_tasks(reranker, TASKS, journal))
    assert second[:2] == first[:2]
    assert second[2].logits == pytest.approx(first[2].logits, abs=1e-4)
    assert list(score_tasks(reranker, TASKS, journal)) == second


@pytest.mark.parametrize(
    "change", [{"query": "coffee"}, {"passages": TASKS[0].passages | {"short": "black tea"}}]
)
def test_a_changed_text_invalidates_its_entry(reranker, tmp_path, caplog, change):
    caplog.set_level("INFO")
    first = list(score_tasks(reranker, TASKS, tmp_path / "journal"))
    second = list(score_tasks(reranker, [replace(TASKS[0], **change), *TASKS[1:]], tmp_path / "journal"))
    assert second[0].logits != first[0].logits
    assert second[1:] == first[1:]
    assert "2 of 3" in caplog.text and "changed" in caplog.text


def test_changed_settings_invalidate_the_journal(reranker, tiny_model, tmp_path):
    score_tasks(reranker, TASKS, tmp_path / "journal")
    windowed = Reranker(tiny_model, precision="fp32", max_length=64)
    assert [scores.truncated for scores in score_tasks(windowed, TASKS, tmp_path / "journal")] == [0, 0, 0]
