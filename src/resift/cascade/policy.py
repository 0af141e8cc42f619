"""A fitted cascade, and its rule for stopping a candidate."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from resift.inputs.sequences import BoolArray, FloatArray, IntArray

VERSION = 1
"""Raise it when the file's layout or the probe features change."""
_MAX_PARTITION_TOKENS = 100_000
"""The hidden states of a partition are all in memory at once."""


class ExitRule(NamedTuple):
    """How to find a top k, and how well that worked on held-out queries."""

    top_k: int
    margins: list[float]
    """At each exit, how far a candidate's estimate may lie below the k-th best, in logits."""
    kept: float
    """The fraction of the true top k that was found."""
    work: float
    """The fraction of the layers' work that was done."""


@dataclass(frozen=True, eq=False)
class Cascade:
    data: str
    queries: int
    depth: int
    """The median number of candidates of those queries."""
    keep: float
    exits: list[int]
    """How many blocks have run at each exit. A layer is two blocks."""
    rules: list[ExitRule]
    """By rising k. There is none for a k at which stopping early would be unsafe, or save little."""
    probes: FloatArray = field(repr=False)
    """[exits, features]: the weights that estimate a logit, up to a constant for each query."""
    fingerprint: str | None = None
    """Of the model that it was fitted to."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any], probes: FloatArray, fingerprint: str) -> Cascade:
        rules = [
            ExitRule(rule["top_k"], rule["margins"], rule["kept"], rule["work"]) for rule in fields["rules"]
        ]
        return cls(
            fields["data"],
            fields["queries"],
            fields["depth"],
            fields["keep"],
            fields["exits"],
            rules,
            probes,
            fingerprint,
        )

    def to_dict(self) -> dict[str, object]:
        return {
            "version": VERSION,
            "data": self.data,
            "queries": self.queries,
            "depth": self.depth,
            "keep": self.keep,
            "exits": self.exits,
            "rules": [
                dict(zip(("top_k", "margins", "kept", "work"), rule, strict=True)) for rule in self.rules
            ],
        }

    def find_rule(self, top_k: int) -> ExitRule | None:
        """The rule of the smallest calibrated k that is at least `top_k`."""
        return next((rule for rule in self.rules if rule.top_k >= top_k), None)

    def partition_candidates(self, token_counts: IntArray) -> list[IntArray]:
        """Equal groups of about the fitted depth. Each group keeps its own top k."""
        size = len(token_counts)
        group_count = max(round(size / self.depth), get_min_partition_count(token_counts))
        return [
            np.arange(first, size, group_count, dtype=np.int32) for first in range(min(group_count, size))
        ]

    def __str__(self) -> str:
        title = f"Fitted on {self.queries} queries of {self.data}, with {self.depth} candidates each."
        if not self.rules:
            return f"{title}\nStopping early cannot keep {self.keep:.0%} and save time, so every layer runs."
        return "\n".join(
            [
                title,
                "\ntop k   kept   work",
                *(f"{rule.top_k:5}  {rule.kept:5.1%}  {rule.work:5.0%}" for rule in self.rules),
                "On held-out queries: the fraction of the true top k that is kept, and of the layers' work.",
                "resift uses the smallest k of at least top_k. If there is none, every layer runs.",
            ]
        )


def get_min_partition_count(token_counts: IntArray) -> int:
    return -(-int(token_counts.sum()) // _MAX_PARTITION_TOKENS)


def compute_score_gaps(estimates: FloatArray, top_k: int) -> FloatArray:
    """How far each estimate lies below the k-th best."""
    gaps: FloatArray = np.sort(estimates)[-top_k:][0] - estimates
    return gaps


def compute_keep_mask(estimates: FloatArray, top_k: int, margin: float) -> BoolArray:
    """Candidates with a NaN or infinite estimate are kept, so that the final non-finite check raises."""
    return ~(compute_score_gaps(estimates, top_k) > margin) | ~np.isfinite(estimates)
