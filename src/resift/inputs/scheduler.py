"""Batching for an engine that pads attention and runs several streams, so that all streams finish together.

Costs are in tokens: 1 is the time that a token takes in the linear layers.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from resift.inputs.sequences import IntArray

BATCH_TOKENS = 1024
_BATCH_OVERHEAD = 40
"""The cost of reading the weights, and of setting up for a batch's shape."""
_THREAD_SCALING = 0.7
"""n threads on one batch are about n ** _THREAD_SCALING times as fast as one."""


def get_padded_lengths(lengths: IntArray) -> IntArray:
    """Few lengths mean few kernels, each of which takes time to build and stays in memory."""
    steps = np.where(lengths <= 256, 8, 16)
    return (-(-lengths // steps) * steps).astype(np.int32)


@dataclass(frozen=True)
class BatchScheduler:
    hidden_size: int
    mixes_lengths: bool
    """Whether sequences of different padded lengths may share a batch."""

    def make_batches(self, lengths: IntArray, stream_count: int) -> Iterator[IntArray]:
        """Sequence indices, longest first. Each batch is sized for the stream that will be idle next."""
        order = np.argsort(-lengths, kind="stable").astype(np.int32)
        attention_costs = self._estimate_attention_costs(lengths[order])
        costs = lengths[order] + attention_costs
        stream_loads = np.zeros(stream_count)
        total_cost = costs.sum()
        start = 0
        while start < len(order):
            stream = stream_loads.argmin()
            candidates = slice(start, start + max(1, BATCH_TOKENS // lengths[order[start]]))
            padding_costs = np.cumsum(attention_costs[start] - attention_costs[candidates])
            batch_costs = np.cumsum(costs[candidates]) + padding_costs
            is_balanced = (
                stream_loads[stream] + batch_costs - costs[candidates] / 2 <= total_cost / stream_count
            )
            size = max(1, int(np.sum(is_balanced & (padding_costs <= _BATCH_OVERHEAD * self.mixes_lengths))))
            yield order[start : start + size]
            start += size
            stream_loads[stream] += batch_costs[size - 1] + _BATCH_OVERHEAD
            total_cost += padding_costs[size - 1] + _BATCH_OVERHEAD

    def prefers_single_stream(self, lengths: IntArray, thread_count: int) -> bool:
        """Whether all threads on each batch would finish sooner than one stream per thread."""
        costs = lengths + self._estimate_attention_costs(lengths)
        return bool(costs.sum() / thread_count**_THREAD_SCALING < costs.max())

    def _estimate_attention_costs(self, lengths: IntArray) -> NDArray[np.float64]:
        return 0.75 * get_padded_lengths(lengths).astype(np.float64) ** 2 / self.hidden_size
