"""A training set and its statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from resift.data.trec import Qrels
from resift.sampling.groups import Group
from resift.sampling.options import SamplingOptions


@dataclass(frozen=True)
class TrainingSetSummary:
    """Counts over all groups of a training set."""

    queries: int
    positives: int
    negatives: int
    judgments: int
    """Distinct pairs whose label is a judgment. Other labels are assumed, or come from the teacher."""
    repeated: int
    """Negatives that also occur in an earlier group of the same query."""
    dropped: int
    """Negatives that the teacher scored within the margin of their positive."""
    shortfall: dict[str, int]
    """How many `queries`, `positives` and `negatives` were requested but not available."""

    @property
    def pairs_per_query(self) -> float:
        return round((self.positives + self.negatives) / self.queries, 1)

    @property
    def name(self) -> str:
        """Queries / pairs per query, such as 2,500/2."""
        return f"{self.queries:,}/{self.pairs_per_query:g}"


@dataclass(frozen=True)
class TrainingSet:
    groups: list[Group] = field(repr=False)
    summary: TrainingSetSummary
    options: SamplingOptions | None
    """None if the groups were read from a file."""

    def to_dict(self) -> dict[str, Any]:
        """The output of `resift sample --json`. Job records and study trials store it too."""
        return {
            "design": self.summary.name,
            "queries": self.summary.queries,
            "positives": self.summary.positives,
            "negatives": self.summary.negatives,
            "judgments": self.summary.judgments,
            "repeated": self.summary.repeated,
            "dropped": self.summary.dropped,
            "shortfall": self.summary.shortfall,
            "options": self.options.to_dict() if self.options else None,
        }

    def __str__(self) -> str:
        summary = self.summary
        lines = [
            f"Training set: {summary.queries:,} queries, {summary.pairs_per_query:g} pairs per query "
            f"({summary.positives:,} positives, {summary.negatives:,} negatives)."
        ]
        if self.options:
            lines.append(f"Judgments used: {summary.judgments:,}.")
        if summary.dropped:
            lines.append(f"The teacher dropped {summary.dropped:,} likely false negatives.")
        if summary.repeated:
            lines.append(f"{summary.repeated:,} negatives repeat within a query that has too few.")
        if summary.shortfall:
            lines.append(
                f"Shortfall: {format_shortfall(summary.shortfall)}. No more match the sampling options."
            )
        return "\n".join(lines)


def format_shortfall(shortfall: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in shortfall.items())


def summarize_groups(
    groups: Sequence[Group], qrels: Qrels, options: SamplingOptions | None = None, dropped_count: int = 0
) -> TrainingSetSummary:
    query_count = len({group.query_id for group in groups})
    negative_pairs = [(group.query_id, passage.id) for group in groups for passage in group.negatives]
    distinct_pairs = {*negative_pairs, *((group.query_id, group.positive.id) for group in groups)}
    missing_counts = {}
    if options:
        missing_counts = {
            "queries": (options.num_queries or query_count) - query_count,
            "positives": (options.num_positives or 0) * query_count - len(groups),
            "negatives": options.num_negatives * len(groups) - len(negative_pairs),
        }
    return TrainingSetSummary(
        queries=query_count,
        positives=len(groups),
        negatives=len(negative_pairs),
        judgments=sum(passage_id in qrels.get(query_id, ()) for query_id, passage_id in distinct_pairs),
        repeated=len(negative_pairs) - len(set(negative_pairs)),
        dropped=dropped_count,
        shortfall={kind: count for kind, count in missing_counts.items() if count > 0},
    )
