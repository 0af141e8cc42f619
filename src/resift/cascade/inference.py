"""Running a query's candidates from exit to exit: all of them to fit a cascade, or those that it keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from resift.cascade.policy import Cascade, ExitRule, compute_keep_mask
from resift.engines.info import ModelInfo
from resift.engines.native.backend import is_native_supported
from resift.errors import ResiftError
from resift.inputs.batching import chunk_pairs, deduplicate_items
from resift.inputs.sequences import BoolArray, FloatArray, IntArray
from resift.inputs.windows import Pair, PairWindows
from resift.progress import track_progress
from resift.scorer import PairScorer, PairScores
lazy from resift.engines.native.engine import NativeEngine

ExitCallback = Callable[[int, PairWindows, FloatArray], BoolArray]
"""From an exit's index, the pairs that reach it and their windows' probe features, which pairs continue."""


def supports_early_exit(info: ModelInfo) -> bool:
    """A GPU would gain little, and a merger's score cannot be estimated window by window."""
    return info.engine in ("native", "openvino") and info.long != "learned" and is_native_supported()


def run_with_exits(
    scorer: PairScorer, windows: PairWindows, exits: Sequence[int], get_keep_mask: ExitCallback
) -> tuple[IntArray, PairWindows, FloatArray]:
    """The indices of the pairs that pass every exit, their windows, and a logit per window."""
    engine = scorer.native_engine
    assert isinstance(engine, NativeEngine)
    active_indices = np.arange(len(windows.window_counts), dtype=np.int32)
    states = None
    for exit_index, (start, stop) in enumerate(pairwise([0, *exits])):
        states, features = engine.run_blocks(
            windows.sequences, windows.query_ends, states, range(start, stop)
        )
        is_kept = get_keep_mask(exit_index, windows, features)
        states = states._replace(rows=states.rows[np.repeat(is_kept, windows.token_counts)])
        active_indices = active_indices[is_kept]
        windows = windows.select_pairs(np.flatnonzero(is_kept))
    assert states
    return active_indices, windows, engine.run_final_blocks(windows.sequences, states, exits[-1])


def tokenize_query(
    scorer: PairScorer, query: str, texts: list[str]
) -> tuple[list[Pair], PairWindows, IntArray]:
    """The distinct pairs, their windows, and each text's index among them."""
    pairs, inverse = deduplicate_items((query, text) for text in texts)
    chunks = chunk_pairs(pairs, scorer.engine.preferred_pair_count)
    return pairs, PairWindows.concatenate([scorer.model.tokenizer(chunk) for chunk in chunks]), inverse


@dataclass(frozen=True)
class EarlyExitScorer:
    scorer: PairScorer
    cascade: Cascade
    rule: ExitRule

    @classmethod
    def for_top_k(cls, scorer: PairScorer, cascade: Cascade, top_k: int) -> EarlyExitScorer | None:
        """None if every layer must run."""
        if cascade.fingerprint not in (None, scorer.info.fingerprint):
            raise ResiftError(f"This cascade was fitted to another model than {scorer.info.model}.")
        rule = cascade.find_rule(top_k)
        return cls(scorer, cascade, rule) if rule and supports_early_exit(scorer.info) else None

    def score_query(self, query: str, texts: list[str], progress: bool = False) -> PairScores:
        if not texts:
            return PairScores.concatenate([])
        pairs, windows, inverse = tokenize_query(self.scorer, query, texts)
        scores = PairScores.make_unscored(windows.truncated)
        partitions = self.cascade.partition_candidates(windows.token_counts)
        for indices in track_progress(partitions, "Scoring") if progress else partitions:
            scores[indices] = self.score_windows([pairs[i] for i in indices], windows.select_pairs(indices))
        return scores[inverse]

    def score_windows(self, pairs: Sequence[Pair], windows: PairWindows) -> PairScores:
        """For one partition. A pair's windows stop together, so the scores that it does get are exact."""
        if len(pairs) <= self.rule.top_k:
            logits, _ = self.scorer.native_engine.compute_logits(windows.sequences)
            return self.scorer.pool_window_logits(pairs, windows, logits)
        indices, kept_windows, logits = run_with_exits(
            self.scorer, windows, self.cascade.exits, self._get_keep_mask
        )
        scores = PairScores.make_unscored(windows.truncated)
        scores[indices] = self.scorer.pool_window_logits(
            [pairs[index] for index in indices], kept_windows, logits
        )
        return scores

    def _get_keep_mask(self, exit_index: int, windows: PairWindows, features: FloatArray) -> BoolArray:
        # A matrix product would start BLAS threads, which compete with the engine's.
        estimates = np.einsum("wf,f->w", features, self.cascade.probes[exit_index])
        estimates = windows.pool_logits(estimates, self.scorer.info.long)
        return compute_keep_mask(estimates, self.rule.top_k, self.rule.margins[exit_index])
