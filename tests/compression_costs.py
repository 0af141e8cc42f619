"""Replaces the timings of `compress` by counts of heads and units."""

from contextlib import contextmanager

import pytest

from resift.compression import pruning, speed
from resift.compression.structure import get_layer_sizes


def count_cost(sizes):
    return 10 + sum(2 + 10 * size.heads + size.units for size in sizes[:-1] if size)


@contextmanager
def patch_timings():
    def count_seconds(scorers, pairs):
        return [count_cost(get_layer_sizes(scorer.model)) for scorer in scorers]

    def count_plan_costs(original, plans, pairs, directory):
        return [count_cost(plan) / count_cost(get_layer_sizes(original.model)) for plan in plans]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speed, "measure_seconds", count_seconds)
        patch.setattr(pruning, "measure_plan_costs", count_plan_costs)
        patch.setattr(pruning, "_FITTING_TOKENS", 2000)
        patch.setattr(pruning, "_CHECK_TOKENS", 1000)
        yield
