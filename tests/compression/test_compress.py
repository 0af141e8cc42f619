"""`compress` from end to end. Times are replaced by counts of heads and units, so no test depends on load."""

import json
import logging

import numpy as np
import pytest
from compression_costs import patch_timings
from tiny import compute_reference_outputs, make_random_pairs, save_tiny_model
from toy import save_toy_collection
from typer.testing import CliRunner

import resift
from resift import Reranker, ResiftError
from resift.cli.app import app
from resift.compression import pruning
from resift.compression.datasets import plan_distillation, prepare_data
from resift.compression.options import CompressionOptions
from resift.compression.results import compute_agreement
from resift.compression.structure import get_layer_sizes
from resift.engines.native.backend import is_native_supported
from resift.models.loading import load_model
from resift.models.options import ModelOptions
from resift.models.training_queries import TrainingQueries, read_training_queries
from resift.training import loop
from resift.training.trainer import Trainer

OPTIONS = {"speedup": 1.6, "training_tokens": 6000, "learning_rate": 3e-3, "dev_depth": 8}


@pytest.fixture(scope="module", autouse=True)
def counted_times():
    with patch_timings():
        yield


@pytest.fixture(scope="module")
def compressed(counted_times, toy, tiny_model, tmp_path_factory):
    return resift.compress(toy, tmp_path_factory.mktemp("compressed") / "model", model=tiny_model, **OPTIONS)


def test_the_output_is_smaller_and_learns_from_judgments(compressed):
    assert 1.6 <= compressed.speedup < 2
    assert compressed.kept == "distilled" and compressed.scores["distilled"] > compressed.scores["original"]
    assert [path.name for path in compressed.output.parent.iterdir()] == ["model"]
    ranker = Reranker(compressed.output, engine="torch", precision="fp32")
    assert get_layer_sizes(ranker.scorer.model) == [size for size in compressed.plan if size]
    assert ranker.info.long == "max"
    pairs = make_random_pairs((3, 8))
    expected = compute_reference_outputs(compressed.output, pairs)[:, 0]
    np.testing.assert_allclose(ranker.logits(pairs), expected, atol=1e-4)


def test_the_output_records_its_queries_and_its_results(compressed, toy):
    record = json.loads((compressed.output / "training.json").read_text())
    assert record["settings"]["loss"] == "infonce-margin-mse" and record["validation"]["source"] == "dev"
    assert record["score_shift"]["target"] == "start"
    assert "Agreement with the original" in (compressed.output / "README.md").read_text()
    queries = read_training_queries(compressed.output)
    train, dev, test = (resift.load(toy, split=split).queries.values() for split in ("train", "dev", "test"))
    assert all(map(queries.was_trained_on, train)) and not any(map(queries.was_trained_on, dev))
    assert all(text in queries for text in dev) and not any(text in queries for text in test)


@pytest.mark.skipif(not is_native_supported(), reason="The native engine does not support this CPU.")
def test_the_cascade_can_be_fitted_to_the_output(compressed, toy):
    ranker = Reranker(compressed.output, engine="native", precision="fp32")
    cascade = resift.calibrate(toy, model=ranker, split="train", queries=20, depth=8)
    texts = [passage for _, passage in make_random_pairs()]
    [hit] = ranker.rerank("100 code", texts, 1, cascade=cascade)
    assert hit.logit == pytest.approx(ranker.logits([("100 code", hit.text)])[0], abs=1e-4)


def test_an_interrupted_job_resumes_without_pruning_again(
    compressed, toy, tiny_model, tmp_path, monkeypatch, caplog
):
    train_step = Trainer.train_step

    def interrupt_or_train(trainer, step_index, groups):
        if step_index == 3:
            raise KeyboardInterrupt
        return train_step(trainer, step_index, groups)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SAVE_INTERVAL_SECONDS", -1)
        patch.setattr(Trainer, "train_step", interrupt_or_train)
        resift.compress(toy, tmp_path / "out", model=tiny_model, **OPTIONS)
    with pytest.raises(ResiftError, match=r"speedup was 1\.6"):
        resift.compress(toy, tmp_path / "out", model=tiny_model, **OPTIONS | {"speedup": 2})
    with pytest.raises(ResiftError, match="other inputs"):
        resift.train(toy, tmp_path / "out", model=tiny_model)
    monkeypatch.delattr(pruning, "prune_model")
    caplog.set_level(logging.INFO, "resift")
    resumed = resift.compress(toy, tmp_path / "out", model=tiny_model, **OPTIONS)
    assert "Resuming after step" in caplog.text
    assert resumed.distillation.history.losses == pytest.approx(
        compressed.distillation.history.losses, abs=1e-3
    )


def test_without_judgments_the_command_distills_from_a_teacher(compressed, tiny_model, tmp_path):
    data = save_toy_collection(tmp_path / "data", {"train": 50}, judged=False)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    paths = [data, "-o", tmp_path / "out", "--model", tiny_model, "--teacher", compressed.output]
    result = CliRunner().invoke(app, ["compress", *map(str, paths), *flags, "--json"], catch_exceptions=False)
    record = json.loads(result.stdout)
    means = record["validation"]["means"]
    assert record["validation"]["source"] == "held-out, graded by the teacher"
    assert record["settings"]["loss"] == "margin-mse"
    assert means["distilled"]["nDCG@10"] > means["pruned"]["nDCG@10"]


def test_judgments_can_be_ignored_and_distillation_skipped(toy, tiny_model, tmp_path):
    options = OPTIONS | {"judgments": False, "training_tokens": 0, "max_length": 40}
    result = resift.compress(toy, tmp_path / "out", model=tiny_model, **options)
    assert (result.kept, result.validation) == ("pruned", "dev, graded by the original")
    assert result.scores["original"] == 1 and "Verdict" not in str(result)
    assert load_model(ModelOptions(str(result.output))).max_length == 40
    with pytest.raises(ResiftError, match="--overwrite"):
        resift.compress(toy, tmp_path / "out", model=tiny_model, **options)


@pytest.mark.parametrize(
    ("judgments", "pair_count", "expected"),
    [
        (False, 80, (20, 1, 3, 1)),
        (False, 480, (None, 3, 3, 1)),
        (True, 480, (None, 3, 11, 1)),
        (True, 1300, (None, 9, 15, 2)),
    ],
)
def test_the_token_budget_goes_to_queries_then_pairs_then_epochs(
    toy, tiny_model, judgments, pair_count, expected
):
    """The collection has 40 training queries, each with one positive. Every pair is cut to 12 tokens."""
    options = CompressionOptions(judgments=judgments, training_tokens=12 * pair_count)
    data = prepare_data(resift.load(toy, purpose="train"), None, options, TrainingQueries())
    model = load_model(ModelOptions(str(tiny_model), max_length=12, long="truncate"))
    sampling, training = plan_distillation(data, model, options)
    assert (sampling.num_queries, sampling.num_positives, sampling.num_negatives, training.epochs) == expected


def test_agreement_is_the_overlap_of_the_top_k():
    original = {"q1": {str(index): -index for index in range(12)}, "q2": {"a": 1, "b": 0}}
    logits = {"q1": original["q1"] | {"11": 1}, "q2": {"a": 1, "b": 0}}
    assert compute_agreement(logits, original) == pytest.approx((0.5, 0.95))


@pytest.mark.parametrize(
    ("family", "settings", "options", "message"),
    [
        ("modernbert", {}, {}, "modernbert.*cannot be compressed.*resift train --teacher"),
        ("bert", {"num_hidden_layers": 1}, {}, "one layer"),
        ("bert", {}, {"speedup": 50}, r"speedup=50 is out of reach.*6\.5 times"),
        ("bert", {}, {"speedup": 0.5}, r"speedup=0\.5"),
        ("bert", {}, {"teacher": "./missing"}, "missing"),
        ("bert", {}, {"epochs": 2}, "'epochs' is unknown"),
    ],
)
def test_a_refusal_leaves_nothing_behind(toy, tmp_path, family, settings, options, message):
    model = save_tiny_model(tmp_path / "model", family, **settings)
    with pytest.raises(ResiftError, match=message):
        resift.compress(toy, tmp_path / "out", model=model, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
