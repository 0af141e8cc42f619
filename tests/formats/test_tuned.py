"""A directory that `resift tune` wrote, with version 1 of the settings file, must keep its ranking."""

import json
import shutil
from pathlib import Path

import pytest

import resift
from resift.ranking.settings import RankingSettings

RELEASE = Path(__file__).parent / "0.2.0-tuned"


@pytest.fixture
def reranker(tmp_path):
    return resift.Reranker(shutil.copytree(RELEASE / "tuned", tmp_path / "tuned"))


def test_a_tuned_model_keeps_its_settings_and_its_ranking(reranker):
    expected = json.loads((RELEASE / "hits.json").read_bytes())
    assert reranker.settings == RankingSettings(**expected["settings"])
    assert (reranker.info.precision, reranker.info.max_length) == ("fp32", 32)
    hits = reranker.rerank(
        expected["query"], expected["passages"], first_stage_scores=expected["first_stage_scores"]
    )
    assert [hit.index for hit in hits] == expected["indices"]
    assert [hit.logit for hit in hits] == pytest.approx(expected["logits"], abs=1e-5)


def test_a_tuned_model_keeps_its_tuning_queries(reranker):
    rows = [
        {"query_id": query, "query": query, "passage": "kite", "rank": 1} for query in ("tea 0", "tea 999")
    ]
    assert resift.run(rows, model=reranker).seen_queries == ["tea 0"]
