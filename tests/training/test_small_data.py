"""The defaults for small training sets, and the options and the precision that they use."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from tiny import make_random_pairs, save_tiny_model

import resift
from resift import Reranker, ResiftError
from resift.models.loading import load_model
from resift.models.options import ModelOptions
from resift.sampling.groups import Group, Passage
from resift.training import gradient_check, loop, small_data
from resift.training.module import TrainingModule
from resift.training.options import TrainingOptions

CPU = torch.device("cpu")
GROUPS = [
    Group(str(seed), "tea", passages[0], tuple(passages[1:]))
    for seed in range(2)
    for passages in [[Passage(text, text, 0.0) for _, text in make_random_pairs([30, 9, 50], seed)]]
]
QUICK = {"num_queries": 16, "num_negatives": 3, "dev_queries": 5, "dev_depth": 4}


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    return save_tiny_model(
        tmp_path_factory.mktemp("wide"), "bert", noise=0.02, hidden_size=128, intermediate_size=64
    )


@pytest.fixture
def without_bf16(monkeypatch):
    monkeypatch.setattr("resift.training.devices.has_bf16", lambda device: False)


def plan_job(data, output, **options):
    """The settings and the groups with which training would start."""
    with (
        patch(
            "resift.training.job.TrainingJob.create_trainer", autospec=True, side_effect=KeyboardInterrupt
        ) as create,
        pytest.raises(KeyboardInterrupt),
    ):
        resift.train(data, output, **QUICK | options)
    job, groups, _ = create.call_args.args
    return job.settings, groups


def compute_gradients(directory, precision="fp32", **options):
    model = load_model(ModelOptions(str(directory)))
    module = TrainingModule(model, TrainingOptions(**options), CPU, precision)
    loss = module.accumulate_gradients(GROUPS, dropout=False)
    return loss, {name: weight.grad for name, weight in module.weights.items()}


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
def test_frozen_layers_leave_the_gradients_of_the_others_unchanged(tmp_path, family):
    directory = save_tiny_model(tmp_path, family)
    _, expected = compute_gradients(directory)
    _, actual = compute_gradients(directory, frozen_layers=2)
    assert any(".2." in name for name in actual)
    assert not any(part in name for name in actual for part in ("embed", ".0.", ".1."))
    torch.testing.assert_close(actual, {name: expected[name] for name in actual}, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("frozen_layers", [0, 1])
def test_int8_gradients_are_near_those_of_fp32(wide_model, frozen_layers):
    options = {"frozen_layers": frozen_layers, "loss": "pointwise"}
    _, expected = compute_gradients(wide_model, **options)
    _, actual = compute_gradients(wide_model, "int8", **options)
    for name in (
        "bert.encoder.layer.1.intermediate.dense.weight",
        "bert.encoder.layer.1.attention.self.value.weight",
    ):
        assert 1e-3 < gradient_check.compute_relative_error(actual[name], expected[name]) < 0.1


def test_cached_states_of_frozen_layers_equal_computed_ones(wide_model, monkeypatch):
    model = load_model(ModelOptions(str(wide_model)))
    layers = TrainingModule(model, TrainingOptions(frozen_layers=2), CPU, "int8").backbone._native_layers
    sequences = model.tokenizer(make_random_pairs([5, 20, 9])).sequences
    rows = np.array([2, 0, 2, 1])
    layers.compute_states(sequences.select_rows(rows[:1]))
    actual = layers.compute_states(sequences.select_rows(rows))
    layers._cache.clear()
    np.testing.assert_array_equal(actual, layers.compute_states(sequences)[sequences.get_token_indices(rows)])


def test_a_wrong_int8_gradient_falls_back_to_fp32(wide_model, monkeypatch, caplog):
    arguments = load_model(ModelOptions(str(wide_model))), TrainingOptions(), CPU, "int8"
    assert gradient_check.build_checked_module(*arguments).precision == "int8"
    monkeypatch.setattr(gradient_check, "GRADIENT_TOLERANCE", 1e-6)
    assert gradient_check.build_checked_module(*arguments).precision == "fp32"
    assert "in int8" in caplog.text and "Falling back" in caplog.text


def test_start_weight_adds_the_weighted_margin_error(tiny_model):
    losses = [
        compute_gradients(tiny_model, **options)[0]
        for options in ({}, {"loss": "margin-mse"}, {"start_weight": 3})
    ]
    assert losses[2] == pytest.approx(losses[0] + 3 * losses[1], rel=1e-5)


def test_a_reranker_trains_only_its_top_third(toy, wide_model, tmp_path, without_bf16):
    result = resift.train(toy, tmp_path / "out", model=wide_model, **QUICK)
    expected = {"frozen_layers": 2, "learning_rate": 3e-4, "start_weight": 0.02, "precision": "int8"}
    assert expected.items() <= result.settings.items()
    start = load_file(wide_model / "model.safetensors")
    trained = load_file(result.output / ("rejected" if result.kept == "start" else "") / "model.safetensors")
    changed = {name for name in start if not np.array_equal(start[name], trained[name])}
    assert trained.keys() == start.keys()
    assert any(".layer.2." in name for name in changed)
    assert not any(part in name for name in changed for part in ("embeddings", ".layer.0.", ".layer.1."))


def test_the_start_is_the_teacher_of_its_own_groups(toy, tiny_model, tmp_path):
    _, groups = plan_job(toy, tmp_path / "out", model=tiny_model)
    pairs = [(group.query, passage.text) for group in groups for passage in group.passages]
    actual = [passage.teacher for group in groups for passage in group.passages]
    assert actual == pytest.approx(Reranker(tiny_model).logits(pairs), abs=1e-4)


@pytest.mark.parametrize("options", [{"learning_rate": 2e-5}, {"frozen_layers": 0}, {}])
def test_an_explicit_option_or_a_large_set_keeps_the_general_defaults(
    toy, tiny_model, tmp_path, monkeypatch, options
):
    monkeypatch.setattr(small_data, "MAX_QUERY_COUNT", 16 if options else 15)
    settings, _ = plan_job(toy, tmp_path / "out", model=tiny_model, **options)
    assert (
        settings["learning_rate"] == 2e-5 and not settings["frozen_layers"] and not settings["start_weight"]
    )


@pytest.mark.parametrize(("options", "expected"), [({}, (5, 2)), ({"epochs": 1, "batch_size": 8}, (1, 8))])
def test_a_new_head_gets_more_steps(toy, encoder, tmp_path, options, expected):
    settings, _ = plan_job(toy, tmp_path / "out", model=encoder, **options)
    assert (settings["epochs"], settings["batch_size"]) == expected
    assert settings["learning_rate"] == 1e-4 and not settings["frozen_layers"]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_stopped_job_resumes_exactly_with_the_defaults_that_it_began_with(
    toy, wide_model, tmp_path, monkeypatch, without_bf16, is_old
):
    options = {"model": wide_model, **QUICK}
    save_state = loop.save_state

    def save_and_stop(*arguments):
        save_state(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as context:
        if is_old:
            context.setattr(small_data, "MAX_QUERY_COUNT", 0)
            context.setattr("resift.training.devices.is_int8_supported", lambda: False)
        expected = resift.train(toy, tmp_path / "whole", **options)
        context.setattr(loop, "save_state", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            resift.train(toy, tmp_path / "out", **options)
    if is_old:
        file = tmp_path / "out.partial/inputs.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 2}))
    result = resift.train(toy, tmp_path / "out", **options)
    assert result.settings == expected.settings
    assert result.settings["precision"] == ("fp32" if is_old else "int8")
    assert result.history.losses == expected.history.losses


def test_invalid_options_are_refused(toy, tiny_model, encoder, tmp_path):
    with pytest.raises(ResiftError, match=r"frozen_layers=3.*at most 2"):
        resift.train(toy, tmp_path / "out", model=tiny_model, frozen_layers=3)
    with pytest.raises(ResiftError, match=r"start_weight=0.1.*trained head"):
        resift.train(toy, tmp_path / "out", model=encoder, start_weight=0.1)
    with pytest.raises(ResiftError, match=r"precision='int8'.*auto"):
        resift.train(
            toy, tmp_path / "out", model=save_tiny_model(tmp_path / "other", "mpnet"), precision="int8"
        )
