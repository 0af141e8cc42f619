"""A trained model's scores keep their meaning for `min_score`."""

import json

import numpy as np
import pytest
import tiny
from scipy import special
from tiny import compute_reference_outputs, make_random_pairs, save_tiny_model

import resift
from resift import Reranker
from resift.training.module import TrainingModule
from resift.training.score_scale import fit_to_judgments, fit_to_start, refit_score_scale
from resift.training.validation import ValidationSet

LOGITS = {"q1": {"a": -7.0, "b": -9.0}, "q2": {"a": -8.0, "b": -6.0}}
START_LOGITS = {"q1": {"a": 3.0, "b": -1.0}, "q2": {"a": 5.0, "b": 1.0}}


def make_validation_set(qrels):
    return ValidationSet("dev", [], qrels, None)


def score_split(model, collection, split):
    """[queries, candidates] logits, and whether each candidate is relevant."""
    validation_set = ValidationSet.from_collection(split, resift.load(collection, split=split), 8, 100)
    ranker = Reranker(model, precision="fp32")
    logits = [
        ranker.logits([(task.query, text) for text in task.passages.values()])
        for task in validation_set.tasks
    ]
    labels = [
        [key in validation_set.qrels[task.query_id] for key in task.passages] for task in validation_set.tasks
    ]
    return np.array(logits), np.array(labels)


def test_the_fit_to_the_start_matches_its_deviation_and_its_top_logits():
    """The deviations are √1.25 and √5, and the top logits average −6.5 and 4."""
    assert fit_to_start(LOGITS, START_LOGITS) == pytest.approx((2, 17))
    assert fit_to_start({"q1": {"a": 1.0, "b": 1.0}}, START_LOGITS) is None


def test_the_fit_to_judgments_finds_the_log_likelihood_ratio():
    """For N(−6, 1) against N(−8, 1) it is 2 x + 14, whatever the sizes of the classes."""
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.normal(-6, 1, 2000), rng.normal(-8, 1, 20_000)])
    qrels = {"q": {str(index): 1 for index in range(2000)}}
    logits = {"q": {str(index): value for index, value in enumerate(values)}}
    assert fit_to_judgments(logits, make_validation_set(qrels)) == pytest.approx((2, 14), rel=0.05)


def test_nearly_constant_logits_are_scaled_by_at_most_10():
    logits = {"q1": {"a": 1.001, "b": 1.0}}
    assert fit_to_start(logits, START_LOGITS) == pytest.approx((10, 4 - 10.01))
    scale, bias = fit_to_judgments(logits, make_validation_set({"q1": {"a": 1}}))
    assert scale == pytest.approx(10) and scale * 1.001 + bias > 0 > scale + bias


def test_the_fit_to_judgments_never_reverses_a_ranking():
    scale, _ = fit_to_judgments(LOGITS, make_validation_set({"q1": {"b": 1}, "q2": {"a": 1}}))
    assert scale > 0
    assert fit_to_judgments(LOGITS, make_validation_set({"q1": {"missing": 1}})) is None


@pytest.mark.parametrize("family", ["bert", "roberta", "mpnet"])
def test_transformers_gives_the_refitted_logits(tmp_path, family, monkeypatch):
    """resift has no architecture for mpnet."""
    monkeypatch.setitem(tiny.SPECIFIC, "mpnet", tiny.SIZES)
    directory = save_tiny_model(tmp_path, family)
    pairs = make_random_pairs((3, 8))
    before = compute_reference_outputs(directory, pairs)
    shift = refit_score_scale(directory, LOGITS, START_LOGITS, make_validation_set({}))
    np.testing.assert_allclose(compute_reference_outputs(directory, pairs), 2 * before + 17, atol=1e-4)
    assert "start 100%, trained 0%, refitted 100%" in str(shift)


def test_a_head_without_a_bias_is_unchanged_and_reported(tmp_path):
    directory = save_tiny_model(tmp_path, "llama")
    before = (directory / "model.safetensors").read_bytes()
    shift = refit_score_scale(directory, LOGITS, START_LOGITS, make_validation_set({}))
    assert shift.target is None and "min_score" in str(shift)
    assert (directory / "model.safetensors").read_bytes() == before


def test_a_new_head_separates_relevant_passages_at_one_half(trained, toy):
    logits, is_relevant = score_split(trained.output, toy, "test")
    assert ((special.expit(logits) >= 0.5) == is_relevant).all()
    assert json.loads((trained.output / "training.json").read_text())["score_shift"]["target"] == "judgments"


def test_a_drift_of_the_logits_is_undone(train_tiny, trained, toy, tmp_path, monkeypatch):
    save_model = TrainingModule.save_model

    def save_with_drift(module, directory):
        module.weights["classifier.bias"].data -= 50
        save_model(module, directory)

    monkeypatch.setattr(TrainingModule, "save_model", save_with_drift)
    options = {"model": trained.output, "teacher": trained.output, "num_queries": 4, "learning_rate": 1e-5}
    result = train_tiny(tmp_path / "out", epochs=1, **options)
    assert result.kept == "trained" and "start 100%, trained 0%, refitted 100%" in str(result)
    start_logits, _ = score_split(trained.output, toy, "dev")
    logits, _ = score_split(result.output, toy, "dev")
    assert logits.std() == pytest.approx(start_logits.std(), abs=1e-3)
    assert logits.max(1).mean() == pytest.approx(start_logits.max(1).mean(), abs=1e-3)
