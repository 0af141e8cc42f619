"""Fitting a cascade to a model's own scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from resift.cascade.inference import run_with_exits, tokenize_query
from resift.cascade.policy import (
    Cascade,
    ExitRule,
    compute_keep_mask,
    compute_score_gaps,
    get_min_partition_count,
)
from resift.inputs.sequences import BoolArray, FloatArray, Indices
from resift.inputs.windows import PairWindows
from resift.scorer import PairScorer

TOP_KS = (1, 3, 5, 10, 20, 50)
FOLD_COUNT = 5
_RIDGE_PENALTY = 0.3
_SCALAR_FEATURE_COUNT = 10
"""The last so many features each summarize the match in one number."""
_SCALAR_FEATURE_WEIGHT = 10
"""They are few and reliable, so the ridge penalizes them less than the vectors."""
_RANK_OFFSET = 20
"""A window's weight in the regression is 1 / (its rank + this)."""
_CONFIDENCE_Z = 1.28
"""Standard errors by which the held-out fraction must exceed `keep`: 90%, one-sided."""
_MAX_WORK = 0.85
"""Computing features takes time too, so a rule must save at least 15% of the work."""


@dataclass(frozen=True)
class QueryRecord:
    """A query's candidates, after a run through every layer."""

    windows: PairWindows
    features: NDArray[np.float16]
    """[exits, windows, features]"""
    logits: FloatArray
    """For each window."""
    long: str

    @cached_property
    def ranking(self) -> Indices:
        return np.argsort(-self.windows.pool_logits(self.logits, self.long), kind="stable")

    def estimate_logits(self, probes: FloatArray) -> FloatArray:
        """[exits, candidates]"""
        per_window = np.einsum("ewf,ef->ew", self.features.astype(np.float32), probes)
        return np.stack([self.windows.pool_logits(row, self.long) for row in per_window])


def select_exits(num_layers: int) -> list[int]:
    """In blocks. Each follows an attention block, since only there do query and passage tokens interact.

    None is in the last layer, where little work is left.
    """
    return sorted({2 * (num_layers * sixth // 6) + 1 for sixth in range(4)} - {2 * num_layers - 1})


def record_query(scorer: PairScorer, query: str, texts: list[str]) -> QueryRecord:
    pairs, windows, _ = tokenize_query(scorer, query, texts)
    exits = select_exits(scorer.model.get_architecture().num_layers)
    features: list[list[NDArray[np.float16]]] = [[] for _ in exits]

    def record_features(exit_index: int, active: PairWindows, exit_features: FloatArray) -> BoolArray:
        features[exit_index].append(exit_features.astype(np.float16))
        return np.ones(len(active.window_counts), np.bool_)

    parts = np.array_split(
        np.arange(len(pairs)), min(len(pairs), get_min_partition_count(windows.token_counts))
    )
    results = [run_with_exits(scorer, windows.select_pairs(part), exits, record_features) for part in parts]
    logits = np.concatenate([part_logits for _, _, part_logits in results])
    scorer.pool_window_logits(pairs, windows, logits)  # Raises if a logit is not finite.
    return QueryRecord(windows, np.stack([np.vstack(rows) for rows in features]), logits, scorer.info.long)


def fit_cascade(records: Sequence[QueryRecord], num_layers: int, keep: float, data: str) -> Cascade:
    exits = select_exits(num_layers)
    folds = np.arange(len(records)) % FOLD_COUNT
    # [folds + 1, exits, features]: fitted without each fold, and then on all.
    probes = np.stack([_fit_probes(records, folds, exit_index) for exit_index in range(len(exits))], axis=1)
    estimates = [record.estimate_logits(probes[fold]) for record, fold in zip(records, folds, strict=True)]
    block_count = 2 * num_layers - 2  # With first-token pooling, the last layer costs little.
    validation = _CrossValidation(records, estimates, folds, np.diff([0, *exits, block_count]) / block_count)
    depth = int(np.median([len(record.ranking) for record in records]))
    rules = [
        rule for top_k in TOP_KS if top_k < depth and (rule := validation.find_cheapest_rule(top_k, keep))
    ]
    return Cascade(data, len(records), depth, keep, exits, rules, probes[-1])


def _fit_probes(records: Sequence[QueryRecord], folds: Indices, exit_index: int) -> FloatArray:
    """Ridge regression on the differences within each query, with most weight on its best windows."""
    fold_grams = []
    for fold in range(FOLD_COUNT):
        x = np.vstack(
            [_center_rows(records[index], exit_index) for index in np.flatnonzero(folds == fold).tolist()]
        )
        fold_grams.append(x.T @ x)
    total_gram = np.sum(fold_grams, axis=0)
    probes = []
    for gram in [*(total_gram - fold_gram for fold_gram in fold_grams), total_gram]:
        penalty = _RIDGE_PENALTY * gram.diagonal()[:-1] + 1e-6
        penalty[-_SCALAR_FEATURE_COUNT:] /= _SCALAR_FEATURE_WEIGHT**2
        probes.append(np.linalg.solve(gram[:-1, :-1] + np.diag(penalty), gram[:-1, -1]))
    return np.array(probes, np.float32)


def _center_rows(record: QueryRecord, exit_index: int) -> FloatArray:
    """[windows, features + 1], with the logit last. Every query has the same total weight."""
    x = np.hstack([record.features[exit_index], record.logits[:, None]], dtype=np.float32)
    rank_weights = 1 / (np.argsort(np.argsort(-record.logits)) + _RANK_OFFSET)
    weights = (rank_weights / rank_weights.sum()).astype(np.float32)
    centered: FloatArray = (x - weights @ x) * np.sqrt(weights)[:, None]
    return centered


@dataclass(frozen=True)
class _CrossValidation:
    """Each query's estimates come from probes that were not fitted on it."""

    records: Sequence[QueryRecord]
    estimates: list[FloatArray]
    folds: Indices
    costs: NDArray[np.float64]
    """The fraction of the work before the first exit, and then after each."""

    def find_cheapest_rule(self, top_k: int, keep: float) -> ExitRule | None:
        """Raise the fraction of the top k that each exit may lose, while held-out queries keep enough."""
        top_gaps = [
            np.stack([compute_score_gaps(row, top_k)[record.ranking[:top_k]] for row in estimates])
            for record, estimates in zip(self.records, self.estimates, strict=True)
        ]

        def compute_margins(miss_rate: float, held_out_fold: int | None) -> list[float]:
            gaps = [gaps for gaps, fold in zip(top_gaps, self.folds, strict=True) if fold != held_out_fold]
            return list(np.quantile(np.hstack(gaps), 1 - miss_rate, axis=1, method="higher").clip(0).tolist())

        rule = None
        for miss_rate in np.linspace(0, 1 - keep, 41):
            fold_margins = [compute_margins(miss_rate, fold) for fold in range(FOLD_COUNT)]
            kept, work, full_work = np.transpose(
                [
                    self._simulate_query(index, top_k, fold_margins[fold])
                    for index, fold in enumerate(self.folds)
                ]
            )
            # One more query that loses one of its top k accounts for what a small sample has not shown.
            sample = np.r_[kept, 1 - 1 / top_k]
            if sample.mean() - _CONFIDENCE_Z * sample.std(ddof=1) / np.sqrt(len(sample)) < keep:
                break
            rule = ExitRule(
                top_k,
                compute_margins(miss_rate, None),
                float(kept.mean()),
                float(work.sum() / full_work.sum()),
            )
        return rule if rule and rule.work <= _MAX_WORK else None

    def _simulate_query(self, index: int, top_k: int, margins: list[float]) -> tuple[float, float, float]:
        """The fraction of the top k that passes every exit, the work done, and the work without exits."""
        record = self.records[index]
        token_counts = record.windows.token_counts
        active_indices = np.arange(len(token_counts))
        work = self.costs[0] * token_counts.sum()
        for estimates, margin, cost in zip(self.estimates[index], margins, self.costs[1:], strict=True):
            active_indices = active_indices[compute_keep_mask(estimates[active_indices], top_k, margin)]
            work += cost * token_counts[active_indices].sum()
        return float(np.isin(record.ranking[:top_k], active_indices).mean()), work, float(token_counts.sum())
