"""Selecting a fusion weight and a depth, on queries that are not reported."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from resift.data.collection import Collection
from resift.data.splits import find_dev_queries, hold_out_queries
from resift.data.trec import Qrels, Run
from resift.engines.info import ModelInfo
from resift.errors import ResiftError
from resift.evaluation.measures import evaluate
from resift.pipeline.candidates import has_unordered_candidates
from resift.pipeline.journal import TaskScores
from resift.pipeline.reorder import get_fusion_input, rerank_run
from resift.pipeline.seen_queries import find_seen_queries
from resift.pipeline.stages import QuerySet
from resift.progress import log
from resift.ranking.settings import FusionInput

DEPTH_TOLERANCE = 0.005
"""The maximum loss in the measure at which a smaller depth is still recommended."""

FUSE_WEIGHTS = [step / 10 for step in range(11)]
_DEPTHS = (0, 5, 10, 20, 30, 50, 100, 200, 500, 1000)


@dataclass(frozen=True)
class TuningObjective:
    """A measure as a function of the depth and the fusion weight, computed from existing logits."""

    first_stage: Run
    scores: dict[str, TaskScores]
    qrels: Qrels
    measure: str
    relevance_level: int

    @classmethod
    def from_queries(
        cls, queries: QuerySet, qrels: Qrels, measure: str, fuse_by: FusionInput = "scores"
    ) -> TuningObjective:
        first_stage = dict(get_fusion_input(queries.first_stage, fuse_by))
        return cls(first_stage, dict(queries.scores), qrels, measure, queries.collection.relevance_level)

    def compute_values(self, depth: int, fuse_weight: float) -> list[float]:
        """The measure for each query of `qrels`."""
        first_stage = {query_id: self.first_stage.get(query_id, {}) for query_id in self.qrels}
        logits = {query_id: scores.logits for query_id, scores in self.scores.items()}
        run = rerank_run(first_stage, logits, depth, fuse_weight)
        evaluation = evaluate(self.qrels, run, self.measure, relevance_level=self.relevance_level)
        return [evaluation.per_query[self.measure][query_id] for query_id in self.qrels]

    def compute_mean(self, depth: int, fuse_weight: float) -> float:
        return fmean(self.compute_values(depth, fuse_weight))

    def estimate_milliseconds(self, depth: int) -> float:
        """The scoring time per query, assumed to be proportional to the number of pairs."""
        return 1000 * fmean(task.seconds * min(1, depth / len(task.logits)) for task in self.scores.values())

    def select_fuse_weight(self, depth: int) -> float:
        """The smallest first-stage weight that maximizes the measure."""
        return max(FUSE_WEIGHTS, key=lambda weight: self.compute_mean(depth, weight))


@dataclass(frozen=True)
class SweepRow:
    """One depth: its time per query, and the measure on the tuning queries and on the reported ones."""

    depth: int
    milliseconds: float
    tuning: float
    reported: float


@dataclass(frozen=True)
class Tuning:
    """What was selected, and on which queries. `source` is `dev` or `held-out`. The fields are JSON keys."""

    source: str
    queries: list[str]
    measure: str
    sweep: list[SweepRow]
    recommended_depth: int | None
    chose_weight: bool = False
    """Whether these queries selected the fusion weight, which biases the run's measures on them."""


@dataclass(frozen=True)
class QueryPlan:
    """Which queries are reported, and which select settings."""

    reported_qrels: Qrels
    tuning_qrels: Qrels = field(default_factory=dict)
    dev: Collection | None = None
    """None if the tuning queries are held out from the reported split."""

    @property
    def source(self) -> str:
        return "dev" if self.dev else "held-out"


def plan_tuning(collection: Collection, qrels: Qrels, models: Sequence[ModelInfo]) -> QueryPlan:
    """Tune on dev queries that none of `models` was trained on, or else on half of `qrels`."""
    dev = find_tuning_split(collection)
    if dev:
        # Training queries would favor the model over the first stage. Validation queries are for tuning.
        trained_ids = {
            query_id for info in models for query_id in find_seen_queries(info, dev, include_validation=False)
        }
        dev = dev.select_queries([query_id for query_id in dev.queries if query_id not in trained_ids])
    if dev and dev.queries and qrels:
        return QueryPlan(qrels, dev.qrels, dev)
    held_out_qrels, reported_qrels = split_judgments(collection, qrels)
    return QueryPlan(reported_qrels, held_out_qrels)


def find_tuning_split(collection: Collection) -> Collection | None:
    """The dev queries, if there are any and their first stage is of the same kind."""
    dev = find_dev_queries(collection)
    if dev and has_unordered_candidates(dev) != has_unordered_candidates(collection):
        log.warning(
            "Only one of dev and %s has ordered candidates, so queries are held out.", collection.split
        )
        return None
    return dev


def split_judgments(collection: Collection, qrels: Qrels) -> tuple[Qrels, Qrels]:
    """The judgments of half of the queries to tune on, and of the rest to report."""
    held_out, remaining = hold_out_queries(collection.select_queries(list(qrels)), fraction=0.5)
    if not held_out.queries:
        raise ResiftError(
            "`resift tune`, --fuse and --sweep-depth need two or more distinct judged queries that the model "
            f"was not trained on, got {len(qrels)}. Add judgments."
        )
    return {key: qrels[key] for key in held_out.queries}, {key: qrels[key] for key in remaining.queries}


def sweep_depths(tuning: TuningObjective, reported: TuningObjective, fuse_weight: float) -> list[SweepRow]:
    """The standard depths, up to the largest number of scored candidates per query."""
    max_depth = max(len(scores.logits) for scores in reported.scores.values())
    return [
        SweepRow(
            depth,
            reported.estimate_milliseconds(depth),
            tuning.compute_mean(depth, fuse_weight),
            reported.compute_mean(depth, fuse_weight),
        )
        for depth in list_depths(max_depth)
    ]


def list_depths(max_depth: int) -> list[int]:
    """The standard depths below `max_depth`, from 0, and then `max_depth`."""
    return [*(depth for depth in _DEPTHS if depth < max_depth), max_depth]


def recommend_depth(rows: list[SweepRow]) -> int:
    """The smallest depth within `DEPTH_TOLERANCE` of the best on the tuning queries. 0 is no re-ranking."""
    best_mean = max(row.tuning for row in rows)
    return min(row.depth for row in rows if row.tuning >= best_mean - DEPTH_TOLERANCE)
