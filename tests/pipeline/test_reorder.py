import pytest
from hypothesis import given
from hypothesis import strategies as st

from resift.data.trec import rank_passages
from resift.pipeline.reorder import compute_ceiling, rerank_run

scores = st.floats(-1e4, 1e4, width=32)
candidates = st.dictionaries(st.sampled_from("abcdefgh"), st.tuples(scores, scores), min_size=1)


@given(candidates, st.integers(0, 9), st.sampled_from([0, 0.3, 1]))
def test_the_tail_stays_below_in_first_stage_order(pairs, depth, weight):
    first_stage = {passage: score for passage, (score, _) in pairs.items()}
    logits = {passage: logit for passage, (_, logit) in pairs.items()}
    before = rank_passages(first_stage)
    after = rank_passages(rerank_run({"q": first_stage}, {"q": logits}, depth, weight)["q"])
    assert after[depth:] == before[depth:]
    assert set(after[:depth]) == set(before[:depth])


def test_scores_are_logits_so_confident_ones_do_not_tie():
    run = rerank_run({"q": {"a": 3, "b": 2, "c": 1}}, {"q": {"a": 18.0, "b": 20.0, "c": 19.0}}, depth=3)
    assert list(run["q"].items()) == [("b", 20), ("c", 19), ("a", 18)]


@pytest.mark.parametrize("scale", [1e-3, 1, 1e5])
def test_fusion_ignores_the_scale_of_the_first_stage(scale):
    run = rerank_run(
        {"q": {"a": 7 * scale, "b": 5 * scale}}, {"q": {"a": -3.0, "b": 1.0}}, 2, fuse_weight=0.25
    )
    assert run["q"] == pytest.approx({"b": 0.5, "a": -0.5})


def test_a_constant_first_stage_leaves_the_order_to_the_model():
    run = rerank_run(
        {"q": dict.fromkeys("abc", 0.1)}, {"q": {"a": 3.0, "b": 1.0, "c": 2.0}}, 3, fuse_weight=0.9
    )
    assert rank_passages(run["q"]) == ["a", "c", "b"]


def test_the_ceiling_uses_only_the_candidates_within_the_depth():
    run = compute_ceiling(
        {"q": {"x": 4, "a": 3, "b": 2, "c": 1}}, {"q": {"a": 1, "b": 2, "c": 3, "missed": 3}}, 3
    )
    assert rank_passages(run["q"]) == ["b", "a", "x", "c"]
