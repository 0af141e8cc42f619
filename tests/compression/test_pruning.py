"""Selecting, refitting and storing the heads, units and layers that remain."""

import json
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from tiny import compute_reference_outputs, make_random_pairs, save_tiny_model

from resift import Reranker, ResiftError
from resift.compression.activations import split_batches
from resift.compression.importance import Importance, list_group_counts, measure_importance, prune_block
from resift.compression.planning import CostModel, choose_plan
from resift.compression.refit import refit_weights
from resift.compression.regression import Moments
from resift.compression.speed import load_timing_scorer, measure_plan_costs
from resift.compression.structure import Block, LayerSize, get_layer_sizes, save_pruned_model
from resift.engines.native.backend import is_native_supported
from resift.models.loading import load_model
from resift.models.options import ModelOptions
from resift.models.pruned_shapes import PRUNING_KEY
from resift.scorer import PairScorer

PAIRS = make_random_pairs((1, 3, 8, 20, 21))
PLAN = [LayerSize(1, 24), None, LayerSize(2, 48)]


def prune_to_plan(source, plan, directory):
    model = load_model(ModelOptions(str(source)))
    batches = split_batches(model.tokenizer(make_random_pairs([12] * 60, seed=1)).sequences)
    importance = measure_importance(model, batches, batches)
    save_pruned_model(model, plan, refit_weights(model, plan, importance, batches), directory)
    return importance


def make_block(group_size, group_count, index=0):
    return Block(index, (), "output", "norm", group_size, group_count)


@pytest.mark.parametrize("group_size", [1, 3])
def test_each_removal_is_the_best_one_and_its_refit_is_the_ridge_regression(group_size):
    """The oracle refits every candidate by `lstsq`."""
    rng = np.random.default_rng(group_size)
    size = 6 * group_size
    x = rng.normal(size=(200, size)) @ rng.normal(size=(size, size)) + 3
    weight = rng.normal(size=(4, size))
    bias = rng.normal(size=4)
    row_weights = rng.random(200)
    metric_root = rng.normal(size=(4, 4))
    mean = np.average(x, axis=0, weights=row_weights)
    rows = (x - mean) * np.sqrt(row_weights / row_weights.sum())[:, None]
    rows = np.vstack([rows, np.sqrt(0.01 * (rows**2).sum() / size) * np.eye(size)])

    def refit_groups(groups):
        channels = np.arange(size).reshape(6, -1)[groups].ravel()
        solution = np.linalg.lstsq(rows[:, channels], rows @ weight.T)[0]
        cost = (((rows[:, channels] @ solution - rows @ weight.T) @ metric_root) ** 2).sum()
        return cost, groups, channels, solution.T

    moments = Moments(size)
    moments.add_rows(torch.tensor(row_weights), torch.tensor(x))
    tensors = map(torch.tensor, (weight, bias))
    sizes = prune_block(
        make_block(group_size, 6), *tensors, moments, torch.tensor(metric_root @ metric_root.T)
    )
    groups = list(range(6))
    for count in range(5, 0, -1):
        _, groups, channels, expected = min(refit_groups([g for g in groups if g != out]) for out in groups)
        assert sizes[count].channels.tolist() == channels.tolist()
        np.testing.assert_allclose(sizes[count].weight, expected, atol=1e-4)
        np.testing.assert_allclose(
            sizes[count].bias, weight @ mean + bias - expected @ mean[channels], atol=1e-3
        )


def test_feed_forward_sizes_are_aligned():
    assert list_group_counts(make_block(1, 1536, index=1)) == [*range(1536, 0, -128), 64]
    assert list_group_counts(make_block(32, 12)) == list(range(12, 0, -1))


@pytest.mark.parametrize("budget", [0.1, 0.3, 0.5, 0.8])
def test_the_plan_has_the_least_error_within_the_budget(budget):
    """The oracle enumerates every plan. None of them fits a budget of 0.1."""
    rng = np.random.default_rng(0)
    errors = [
        dict(zip(sizes, np.sort(rng.random(3)), strict=True)) for sizes in [(4, 2, 1), (40, 20, 10)] * 3
    ]
    costs = CostModel(0.1, 0.05, 0.03, 0.003)
    last_size = LayerSize(4, 40)
    sizes = [LayerSize(*size) for size in product(errors[0], errors[1])]
    plans = [[*plan, last_size] for plan in product(sizes, [*sizes, None], [*sizes, None])]

    def sum_errors(plan):
        return sum(
            errors[2 * layer][size.heads] + errors[2 * layer + 1][size.units] if size else 2.5
            for layer, size in enumerate(plan[:-1])
        )

    affordable = [plan for plan in plans if costs.estimate_cost(plan) <= budget + 1e-9]
    expected = min(affordable, key=sum_errors) if affordable else min(plans, key=costs.estimate_cost)
    assert choose_plan(Importance([], errors, [2.5] * 3, []), last_size, costs, budget) == expected


def test_the_cost_model_recovers_its_coefficients():
    costs = CostModel(0.1, 0.05, 0.03, 0.003)
    last_size = LayerSize(4, 40)
    plans = [[LayerSize(*size)] * 2 + [last_size] for size in ((4, 40), (1, 10), (4, 10))]
    plans.append([LayerSize(1, 10), None, last_size])
    fitted = CostModel.fit_measurements(plans, list(map(costs.estimate_cost, plans)))
    assert vars(fitted) == pytest.approx(vars(costs))


def test_redundant_heads_and_units_are_removed_with_almost_no_error(tmp_path):
    def duplicate_channels(model):
        for layer in model.bert.encoder.layer:
            attention = layer.attention.self
            for linear in (attention.query, attention.key, attention.value, layer.intermediate.dense):
                for tensor in linear.parameters():
                    tensor[len(tensor) // 2 :] = tensor[: len(tensor) // 2]

    source = save_tiny_model(tmp_path / "source", "bert", edit=duplicate_channels)
    importance = prune_to_plan(source, [LayerSize(1, 24)] * 2 + [LayerSize(2, 48)], tmp_path / "pruned")
    expected = compute_reference_outputs(source, PAIRS)
    actual = compute_reference_outputs(tmp_path / "pruned", PAIRS)
    assert np.abs(actual - expected).max() < 0.1 * expected.std()
    assert importance.block_errors[1][24] < 0.01 * importance.block_errors[1][12]


def test_a_layer_that_only_rescales_is_folded_into_the_previous_norm(tmp_path):
    def make_layer_affine(model):
        first, second, _ = model.bert.encoder.layer
        for linear in (second.attention.output.dense, second.output.dense):
            linear.weight.zero_()
            linear.bias.zero_()
        for norm in (first.output.LayerNorm, second.attention.output.LayerNorm):
            norm.reset_parameters()

    source = save_tiny_model(tmp_path / "source", "bert", edit=make_layer_affine)
    prune_to_plan(source, [LayerSize(2, 48), None, LayerSize(2, 48)], tmp_path / "pruned")
    expected = compute_reference_outputs(source, PAIRS)
    actual = compute_reference_outputs(tmp_path / "pruned", PAIRS)
    assert np.abs(actual - expected).max() < 0.1 * expected.std()


@pytest.mark.parametrize(
    ("family", "engine"),
    [
        ("bert", "native"),
        ("bert", "openvino"),
        ("distilbert", "torch"),
        ("electra", "torch"),
        ("roberta", "torch"),
    ],
)
def test_transformers_and_resift_agree_on_a_pruned_model(tmp_path, family, engine):
    if engine == "native" and not is_native_supported():
        pytest.skip("The native engine does not support this CPU.")
    prune_to_plan(save_tiny_model(tmp_path / "source", family), PLAN, tmp_path / "pruned")
    ranker = Reranker(tmp_path / "pruned", precision="fp32", engine=engine)
    assert get_layer_sizes(ranker.scorer.model) == [(1, 24), (2, 48)]
    expected = compute_reference_outputs(tmp_path / "pruned", PAIRS)[:, 0]
    np.testing.assert_allclose(ranker.logits(PAIRS), expected, atol=1e-4)


def test_a_pruned_model_can_be_pruned_again(tiny_model, tmp_path):
    prune_to_plan(tiny_model, PLAN, tmp_path / "once")
    prune_to_plan(tmp_path / "once", [LayerSize(1, 8), LayerSize(2, 48)], tmp_path / "twice")
    ranker = Reranker(tmp_path / "twice", engine="torch", precision="fp32")
    assert get_layer_sizes(ranker.scorer.model) == [(1, 8), (2, 48)]
    expected = compute_reference_outputs(tmp_path / "twice", PAIRS)[:, 0]
    np.testing.assert_allclose(ranker.logits(PAIRS), expected, atol=1e-4)


def test_shapes_that_do_not_match_the_weights_are_refused(tiny_model, tmp_path):
    prune_to_plan(tiny_model, PLAN, tmp_path)
    name = "bert.encoder.layer.0.output.dense.weight"
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors | {name: tensors[name] + 1}, tmp_path / "model.safetensors")
    with pytest.raises(ResiftError, match=f"{PRUNING_KEY}.*nonzero values of {name}"):
        Reranker(tmp_path, engine="torch", precision="fp32").logits(PAIRS)
    config = json.loads((tmp_path / "config.json").read_text())
    for entry, message in (
        ({"version": 2}, "Upgrade"),
        ({"version": 1, "shapes": {name: [32, 49]}}, "does not match"),
        ({"version": 1, "shapes": {"missing": [1]}}, "does not match"),
        ([], "does not match"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | {PRUNING_KEY: entry}))
        with pytest.raises(ResiftError, match=message):
            Reranker(tmp_path)


def test_a_plan_is_timed_on_a_model_of_its_size(tiny_model, tmp_path, monkeypatch):
    timed_sizes = []
    score_pairs = PairScorer.score_pairs

    def record_sizes(scorer, pairs):
        timed_sizes.append(get_layer_sizes(scorer.model))
        return score_pairs(scorer, pairs)

    monkeypatch.setattr(PairScorer, "score_pairs", record_sizes)
    original = load_timing_scorer(ModelOptions(str(tiny_model)))
    [cost] = measure_plan_costs(original, [PLAN], PAIRS, tmp_path / "probes")
    assert timed_sizes == [[(2, 48)] * 3, [(1, 24), (2, 48)]] * 5
    assert np.isfinite(cost) and not any(tmp_path.iterdir())
