"""Choosing the size of each layer: the least estimated error within a budget of measured time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import optimize

from resift.compression.importance import Importance
from resift.compression.structure import LayerSize, Plan


@dataclass(frozen=True)
class CostModel:
    """Scoring time, as a fraction of the original's. `fixed` includes the last layer, which is not pruned."""

    fixed: float
    per_layer: float
    per_head: float
    per_unit: float

    @classmethod
    def fit_measurements(cls, plans: Sequence[Plan], costs: Sequence[float]) -> CostModel:
        """The non-negative least-squares fit."""
        counts = np.array([_count_parts(plan) for plan in plans], np.float64)
        return cls(*optimize.nnls(counts, np.array(costs))[0].tolist())

    def estimate_cost(self, plan: Plan) -> float:
        return self.fixed + sum(map(self.estimate_layer_cost, plan[:-1]))

    def estimate_layer_cost(self, size: LayerSize | None) -> float:
        return self.per_layer + size.heads * self.per_head + size.units * self.per_unit if size else 0


def _count_parts(plan: Plan) -> list[int]:
    sizes = [size for size in plan[:-1] if size]
    return [1, len(sizes), sum(size.heads for size in sizes), sum(size.units for size in sizes)]


def choose_plan(importance: Importance, last_size: LayerSize, costs: CostModel, budget: float) -> Plan:
    """Solve the multiple-choice knapsack problem. If no plan is within `budget`, return the cheapest.

    The first layer is never removed, because its replacement is folded into the previous layer's norm.
    """
    choices: list[tuple[int, LayerSize | None, float]] = []
    for layer, removal_error in enumerate(importance.layer_errors):
        head_errors, unit_errors = importance.block_errors[2 * layer : 2 * layer + 2]
        choices += [
            (layer, LayerSize(heads, units), head_errors[heads] + unit_errors[units])
            for heads, units in product(head_errors, unit_errors)
        ]
        if layer:
            # A first-order estimate is too low for so large a change, and any block is better than none.
            choices.append(
                (layer, None, max(removal_error, *(error for i, _, error in choices if i == layer)))
            )
    layers, sizes, errors = zip(*choices, strict=True)
    membership = np.array(layers) == np.unique(layers)[:, None]
    choice_costs = np.array([costs.estimate_layer_cost(size) for size in sizes])
    min_cost = sum(choice_costs[row].min() for row in membership)
    solution = optimize.milp(
        np.array(errors) / (max(errors) or 1) * 1e4,
        integrality=1,
        bounds=optimize.Bounds(0, 1),
        constraints=[
            optimize.LinearConstraint(membership, 1, 1),
            optimize.LinearConstraint(choice_costs, ub=max(budget - costs.fixed, min_cost + 1e-6)),
        ],
    )
    return [*(sizes[index] for index in np.flatnonzero(solution.x > 0.5)), last_size]
