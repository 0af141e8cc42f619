"""The longest sequence in which a long-context model reads a passage no slower than in windows.

The estimate counts multiply-adds and measures nothing, so it is the same on every machine and engine.
"""

import re
from math import prod

import numpy as np
from numpy.typing import NDArray

from resift.inputs.sequences import Indices
from resift.inputs.windows import split_windows
from resift.models.architectures.base import Architecture
from resift.models.checkpoint import Checkpoint

_ATTENTION_COST = 2
"""The time of a multiply-add in attention, relative to one in a linear layer, which runs in int8."""
_QUERY_TOKENS = 16
_LENGTH_STEP = 64
_MAX_LENGTH = 8192


def find_one_pass_length(
    checkpoint: Checkpoint,
    architecture: Architecture,
    lengths: range,
    template_token_count: int,
    prefix_token_count: int,
) -> int:
    """The highest `max_length` in `lengths` at which no passage costs more than at the lowest.

    `prefix_token_count` is the template's tokens before the passage, which a causal model computes once.
    """
    repeated_count = template_token_count + _QUERY_TOKENS
    budget = lengths.start - repeated_count
    candidates = np.arange(lengths.start + _LENGTH_STEP, min(lengths.stop, _MAX_LENGTH + 1), _LENGTH_STEP)
    if budget < 1 or not len(candidates):
        return lengths.start
    counts, _, window_lengths = split_windows(
        candidates - repeated_count, np.full_like(candidates, budget), _MAX_LENGTH
    )
    linear_cost = sum(
        prod(shape)
        for name, shape in checkpoint.get_shapes().items()
        if len(shape) == 2 and re.search(r"\.\d+\.", name)
    )

    def estimate_costs(token_counts: Indices) -> NDArray[np.float64]:
        return token_counts * float(linear_cost) + _ATTENTION_COST * count_attention_work(
            architecture, token_counts
        )

    window_costs = counts * estimate_costs(window_lengths[np.cumsum(counts) - 1] + repeated_count)
    if architecture.is_causal:
        window_costs -= (counts - 1) * estimate_costs(np.array([prefix_token_count + _QUERY_TOKENS]))
    is_no_slower = np.logical_and.accumulate(estimate_costs(candidates) <= window_costs)
    return int(candidates[is_no_slower].max(initial=lengths.start))


def count_attention_work(architecture: Architecture, token_counts: Indices) -> NDArray[np.float64]:
    """For each sequence, the multiply-adds of the attention scores and of the weighted sum of values."""
    lengths = token_counts.astype(np.float64)
    work = np.zeros_like(lengths)
    for config in architecture.attention_configs:
        pair_counts = lengths.copy()
        for bound in config.window_bounds:
            reach = lengths if bound is None else lengths.clip(max=bound)
            pair_counts += reach * (lengths - (reach + 1) / 2)
        work += 2 * config.num_heads * config.head_size * pair_counts
    return work
