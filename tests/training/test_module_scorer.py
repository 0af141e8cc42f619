"""Validation on the fastest engine."""

import pytest
import torch
from tiny import make_random_pairs, save_tiny_model

from resift import Reranker
from resift.engines import precision
from resift.models.options import ModelOptions
from resift.pipeline.scoring import ScoringTask
from resift.sampling.groups import Group, Passage
from resift.sampling.options import SamplingOptions
from resift.training.job import TrainingJob
from resift.training.module_scorer import ModuleScorer
from resift.training.options import TrainingOptions

GROUPS = [Group("q", "red kite", Passage("a", "tea"), (Passage("b", "salt"),))]


@pytest.mark.parametrize(("requested", "expected"), [("auto", "int8"), ("fp32", "fp32")])
def test_validation_scores_new_weights_in_the_precision_of_reranker(
    tmp_path, monkeypatch, requested, expected
):
    monkeypatch.setattr(precision, "MIN_HIDDEN_SIZE", 0)
    monkeypatch.setattr(precision, "TOLERANCE", 1)
    # Its weights differ from those of other tests, because the selected precision is cached.
    start = save_tiny_model(tmp_path / "start-model", "bert", noise=0.21, num_hidden_layers=1)
    job = TrainingJob(
        tmp_path,
        SamplingOptions(),
        TrainingOptions(),
        ModelOptions(str(start), device="cpu", precision=requested),
    )
    trainer = job.create_trainer(GROUPS)
    scorer = ModuleScorer(trainer.module, 1, trainer.allows_int8_validation)
    with torch.no_grad():
        trainer.module.weights["bert.embeddings.LayerNorm.weight"].mul_(torch.linspace(0.5, 2, 32))
    trainer.module.save_model(tmp_path / "saved")
    passages = {str(index): text for index, (_, text) in enumerate(make_random_pairs())}
    [(_, logits)] = scorer.score_tasks([ScoringTask("q", "red kite", passages)])
    ranker = Reranker.from_model(job.get_scoring_options(tmp_path / "saved"))
    assert ranker.info.precision == expected
    assert list(logits.values()) == pytest.approx(
        ranker.logits([("red kite", text) for text in passages.values()]), abs=1e-5
    )
