import numpy as np
import pytest
from scipy.special import expit

from resift.ranking.settings import RankingSettings
from resift.tuning.threshold import JudgedHits, ThresholdMeasures


def make_hits(relevant_logits, other_logit=-20.0, **settings):
    """Each query has a relevant passage `a` at first-stage rank 1, and an unjudged one at rank 2."""
    logits = {
        str(index): {"a": float(logit), "b": other_logit} for index, logit in enumerate(relevant_logits)
    }
    first_stage = {query_id: {"a": 2.0, "b": 1.0} for query_id in logits}
    qrels = {query_id: {"a": 1} for query_id in logits}
    return JudgedHits(first_stage, logits, qrels, 1, RankingSettings(**settings))


def test_precision_and_recall_match_a_manual_count():
    first_stage = {"q": {"a": 4, "b": 3, "c": 2, "d": 1}, "r": {"e": 1}}
    logits = {"q": {"a": 1, "b": 3, "c": -1, "d": -2}, "r": {"e": -3}}
    qrels = {"q": {"a": 2, "b": 1, "c": 2, "d": 2}, "r": {"e": 0}, "no candidates": {"f": 2}}
    hits = JudgedHits(first_stage, logits, qrels, 2, RankingSettings(top_k=3))
    assert hits.measure_threshold(None) == ThresholdMeasures(None, 4 / 3, 2 / 4, 2 / 4, 1)
    assert hits.measure_threshold(0.5) == ThresholdMeasures(0.5, 2 / 3, 1 / 2, 1 / 4, 2)


@pytest.mark.parametrize(("count", "removed_count"), [(45, 0), (76, 0), (77, 1)])
def test_the_threshold_is_an_order_statistic_of_the_relevant_scores(count, removed_count):
    """Wilks' sample sizes for 95% coverage with 90% confidence are 45 and 77."""
    hits = make_hits(np.arange(count) / 10 - 3)
    min_score = hits.select_threshold(0.95)
    assert min_score == pytest.approx(expit(removed_count / 10 - 3), rel=1e-3)
    assert hits.measure_threshold(min_score).recall == (count - removed_count) / count


def test_the_threshold_keeps_min_recall_of_new_relevant_hits():
    rng = np.random.default_rng(0)
    thresholds = np.array([make_hits(rng.logistic(size=18)).select_threshold(0.8) for _ in range(100)])
    # The sigmoid of a logistic variable is uniform, so a threshold is also the fraction that it removes.
    assert np.mean(thresholds <= 0.2) == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize(
    ("hits", "min_recall"),
    [
        (make_hits(range(44)), 0.95),
        (make_hits(range(100)), 1),
        (make_hits([-30], top_k=1), 0.95),
        (make_hits([0] * 50, other_logit=1.0), 0.95),
        (make_hits([0] * 50, depth=0), 0.95),
    ],
    ids=["too few relevant hits", "full recall", "no relevant hit", "no gain in precision", "no re-ranking"],
)
def test_no_threshold_is_selected(hits, min_recall):
    assert hits.select_threshold(min_recall) is None


@pytest.mark.parametrize(("removable_count", "has_threshold"), [(8, False), (10, True)])
def test_precision_must_rise_by_a_tenth(removable_count, has_threshold):
    """Of 100 hits, 50 are relevant. Precision rises by a factor of 100 / 92 or 100 / 90."""
    logits = {str(index): {"a": 0.0, "b": -9.0 if index < removable_count else 1.0} for index in range(50)}
    first_stage = {query_id: {"a": 2.0, "b": 1.0} for query_id in logits}
    hits = JudgedHits(first_stage, logits, {query_id: {"a": 1} for query_id in logits}, 1, RankingSettings())
    assert (hits.select_threshold(0.95) is not None) is has_threshold
