import pytest

from resift import Collection
from resift.data.corpus import Corpus
from resift.pipeline.journal import TaskScores
from resift.pipeline.tuning import TuningObjective, recommend_depth, split_judgments, sweep_depths

pytest.importorskip("ir_measures")


def make_objective(answer_rank, top_logit_rank):
    """Forty candidates, of which one has a high logit and the rest have logits near 0."""
    first_stage = {f"p{rank}": -float(rank) for rank in range(1, 41)}
    logits = {passage: score / 1000 for passage, score in first_stage.items()} | {f"p{top_logit_rank}": 9.0}
    return TuningObjective(
        {"q": first_stage}, {"q": TaskScores(logits, 0, 0.4)}, {"q": {f"p{answer_rank}": 1}}, "RR", 1
    )


def test_the_sweep_recommends_the_smallest_depth_that_reaches_the_gain():
    rows = sweep_depths(tuning=make_objective(15, 15), reported=make_objective(35, 35), fuse_weight=0)
    assert [row.depth for row in rows] == [0, 5, 10, 20, 30, 40]
    assert [row.milliseconds for row in rows] == pytest.approx([0, 50, 100, 200, 300, 400])
    assert [row.reported for row in rows] == pytest.approx([1 / 35] * 5 + [1])
    assert recommend_depth(rows) == 20


def test_a_model_that_lowers_the_measure_is_not_recommended():
    assert recommend_depth(sweep_depths(make_objective(1, 2), make_objective(2, 2), fuse_weight=0)) == 0


def test_the_weight_favors_the_better_stage():
    assert make_objective(15, 15).select_fuse_weight(depth=40) == 0
    assert make_objective(1, 2).select_fuse_weight(depth=40) == 1


def test_copies_of_a_query_are_held_out_together():
    queries = {f"q{i}": f"query {i % 9}" for i in range(18)}
    qrels = {query_id: {"a": 1} for query_id in queries}
    collection = Collection("mine", Corpus.from_texts("mine", {}), queries, qrels)
    held_out, reported = split_judgments(collection, qrels)
    assert (len(held_out), len(reported), held_out | reported) == (8, 10, qrels)
    assert not {queries[key] for key in held_out} & {queries[key] for key in reported}
    assert split_judgments(collection, dict(reversed(qrels.items()))) == (held_out, reported)
