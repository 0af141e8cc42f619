"""One-shot structured pruning to a measured speedup."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from resift.compression.activations import split_batches
from resift.compression.importance import list_group_counts, measure_importance
from resift.compression.planning import CostModel, choose_plan
from resift.compression.refit import refit_weights
from resift.compression.speed import measure_plan_costs
from resift.compression.structure import LayerSize, Plan, get_layer_sizes, list_blocks, save_pruned_model
from resift.errors import ResiftError
from resift.fileio import atomic_write
from resift.format_version import check_format_version
from resift.inputs.batching import batch_in_order
from resift.inputs.windows import Pair
from resift.models.loading import Model
from resift.progress import log
from resift.scorer import PairScorer

MODEL_DIRECTORY = "model"
TIMING_TOKENS = 8_000

_PLAN_FILE = "plan.json"
_VERSION = 1
_FITTING_TOKENS = 120_000
_CHECK_TOKENS = 24_000
_BUDGET_MARGIN = 0.95
"""The cost to aim for, as a fraction of the allowed cost. It covers the noise of the measurements."""
_MAX_PLAN_ATTEMPTS = 4


def fit_cost_model(original: PairScorer, speedup: float, pairs: Sequence[Pair], directory: Path) -> CostModel:
    """Time a few plans on `pairs`. Raise if even the smallest is not `speedup` times as fast."""
    *sizes, last_size = get_layer_sizes(original.model)
    minimums = [list_group_counts(block)[-1] for block in list_blocks(original.model)]
    smallest = list(map(LayerSize, minimums[:-2:2], minimums[1:-2:2], strict=True))
    plans: list[Plan] = [
        [smallest[0], *[None] * len(sizes[1:]), last_size],
        [*smallest, last_size],
        [
            *(LayerSize(size.heads, small.units) for size, small in zip(sizes, smallest, strict=True)),
            last_size,
        ],
    ]
    log.info("Measuring the cost of heads, feed-forward units and layers.")
    costs = measure_plan_costs(original, plans, take_pairs(original.model, pairs, TIMING_TOKENS), directory)
    if costs[0] > 1 / speedup:
        raise ResiftError(
            f"speedup={speedup:g} is out of reach: the smallest pruned model is {1 / costs[0]:.1f} times as "
            "fast on this CPU. Use a lower speedup, or start from a smaller model."
        )
    return CostModel.fit_measurements([[*sizes, last_size], *plans], [1, *costs])


def prune_model(
    original: PairScorer,
    costs: CostModel,
    speedup: float,
    pairs: Sequence[Pair],
    directory: Path,
) -> None:
    """Write the plan and `MODEL_DIRECTORY` to `directory`. The first `pairs` select and refit the weights."""
    model = original.model
    timing_pairs = take_pairs(model, pairs, TIMING_TOKENS)
    sequences = model.tokenizer(take_pairs(model, pairs, _FITTING_TOKENS + _CHECK_TOKENS)).sequences
    # At least one sequence goes to each part. With only one, both parts have it.
    split_index = max(1, len(sequences) * _FITTING_TOKENS // (_FITTING_TOKENS + _CHECK_TOKENS))
    rows = np.arange(len(sequences))
    fitting_batches = split_batches(sequences.select_rows(rows[:split_index]))
    check_batches = split_batches(sequences.select_rows(rows[min(split_index, len(rows) - 1) :]))
    log.info("Ranking heads and feed-forward units on %s tokens.", f"{len(sequences.input_ids):,}")
    importance = measure_importance(model, fitting_batches, check_batches)
    budget = _BUDGET_MARGIN / speedup
    for _ in range(_MAX_PLAN_ATTEMPTS):
        plan = choose_plan(importance, get_layer_sizes(model)[-1], costs, budget)
        [cost] = measure_plan_costs(original, [plan], timing_pairs, directory.with_name("probes"))
        if cost <= 1 / speedup:
            break
        budget = min(budget, costs.estimate_cost(plan)) * _BUDGET_MARGIN / (speedup * cost)
    log.info("Refitting the remaining weights by least squares.")
    weights = refit_weights(model, plan, importance, fitting_batches)
    with atomic_write(directory) as temporary_path:
        save_pruned_model(model, plan, weights, temporary_path / MODEL_DIRECTORY)
        (temporary_path / _PLAN_FILE).write_text(json.dumps({"version": _VERSION, "layers": plan}))


def read_plan(directory: Path) -> Plan:
    content = json.loads((directory / _PLAN_FILE).read_bytes())
    check_format_version(content["version"], _VERSION, directory / _PLAN_FILE)
    return [LayerSize(*size) if size else None for size in content["layers"]]


def take_pairs(model: Model, pairs: Sequence[Pair], max_tokens: int) -> Sequence[Pair]:
    """The first of `pairs` that have at most `max_tokens` over all their windows, and at least one."""
    windows = model.tokenizer(pairs[: max(1, max_tokens // 16)])
    return pairs[: next(batch_in_order(windows.token_counts, max_tokens)).stop]
