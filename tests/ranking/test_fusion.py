import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resift.data.trec import rank_passages
from resift.pipeline.reorder import rerank_run, select_hits
from resift.ranking.fusion import fuse_logits
from resift.ranking.settings import RankingSettings

scores = st.integers(-40, 40).map(lambda value: value / 4)


def test_fused_logits_keep_the_mean_and_the_scale_of_the_logits():
    """The mean is -1 and the standard deviation 2. The fused standard scores are -0.5 and 0.5."""
    assert fuse_logits([-3, 1], [7, 5], 0.25).tolist() == [-2, 0]


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_extreme_first_stage_scores_do_not_overflow(scale):
    assert fuse_logits([-3, 1], [7 * scale, 5 * scale], 0.25) == pytest.approx([-2, 0], abs=1e-6)


@given(st.lists(st.tuples(scores, scores), min_size=1, max_size=8), st.integers(0, 9), st.floats(0, 1))
def test_hits_are_in_the_order_of_the_run(pairs, depth, weight):
    first_stage = {str(index): score for index, (score, _) in enumerate(pairs)}
    logits = {str(index): logit for index, (_, logit) in enumerate(pairs)}
    run = rerank_run({"q": first_stage}, {"q": logits}, depth, weight)["q"]
    hits = select_hits(first_stage, logits, RankingSettings(depth=depth, fuse_weight=weight))
    assert [run[hit.text] for hit in hits] == pytest.approx(list(run.values()), abs=1e-4)
    assert [hit.text for hit in hits[depth:]] == rank_passages(first_stage)[depth:]
    assert (np.diff([[hit.logit, hit.score] for hit in hits], axis=0) <= 0).all()
