"""An admitted request's pairs, and the parts of them that batches take."""

import asyncio
import time
from typing import NamedTuple

import numpy as np

from resift.cascade.inference import EarlyExitScorer
from resift.inputs.sequences import IntArray
from resift.inputs.windows import Pair, PairWindows
from resift.scorer import PairScores


class Job:
    """A request's distinct pairs, and their scores so far. It is ready for batches after `set_windows`."""

    windows: PairWindows
    scores: PairScores

    def __init__(self, pairs: list[Pair], estimated_token_count: int) -> None:
        self.pairs = pairs
        self.pending_token_count = estimated_token_count
        """Of the pairs that no batch has taken yet."""
        self.admission_time = time.perf_counter()
        self.delay_seconds = 0.0
        """The time that the server has spent on other requests since this one was admitted."""
        self.batch_fraction = 0.0
        """Its fraction of the tokens of its model's latest batch."""
        self.completion: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.early_exit: EarlyExitScorer | None = None
        self.is_tokenized = False
        self._pending_indices = np.arange(len(pairs), dtype=np.int32)
        self._partitions: list[IntArray] = []

    def set_windows(self, windows: PairWindows, early_exit: EarlyExitScorer | None) -> None:
        self.windows = windows
        self.scores = PairScores.make_unscored(windows.truncated)
        self.pending_token_count = len(windows.sequences.input_ids)
        self.early_exit = early_exit
        self.is_tokenized = True
        if early_exit:
            self._partitions = early_exit.cascade.partition_candidates(windows.token_counts)

    @property
    def is_pending(self) -> bool:
        return self.pending_token_count > 0 and not self.completion.done()

    @property
    def is_ready(self) -> bool:
        return self.is_tokenized and self.is_pending

    def take_segment(self, token_budget: float) -> Segment:
        """The next pairs, up to and including the first that reaches `token_budget`.

        With a cascade it is a whole partition, so that other requests cannot change which pairs exit early.
        """
        if self.early_exit:
            indices = self._partitions.pop()
        else:
            totals = self.windows.token_counts[self._pending_indices].cumsum()
            pair_count = totals.searchsorted(token_budget) + 1
            indices = self._pending_indices[:pair_count]
            self._pending_indices = self._pending_indices[pair_count:]
        token_count = int(self.windows.token_counts[indices].sum())
        self.pending_token_count -= token_count
        return Segment(self, indices, token_count)


class Segment(NamedTuple):
    """The pairs of one job in a batch."""

    job: Job
    indices: IntArray
    token_count: int

    @property
    def pairs(self) -> list[Pair]:
        return [self.job.pairs[index] for index in self.indices.tolist()]

    @property
    def windows(self) -> PairWindows:
        windows = self.job.windows
        return windows if len(self.indices) == len(self.job.pairs) else windows.select_pairs(self.indices)
