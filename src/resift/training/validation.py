"""The queries that select a checkpoint. They come from `dev` or are held out, and never from `test`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from resift.data.collection import Collection
from resift.data.trec import Qrels, Run, rank_passages
from resift.evaluation.measures import Evaluation, evaluate
from resift.hashing import stable_hash
from resift.models.options import ModelOptions
from resift.pipeline import reorder
from resift.pipeline.candidates import ScoringTasks, get_first_stage
from resift.pipeline.scoring import ScoringTask, group_logits_by_query, score_tasks
from resift.reranker import Reranker
from resift.sampling.groups import Group

_TEACHER_GRADES = (3, 2, 2, 1, 1)
_COLLAPSE_THRESHOLD = 1e-4
"""A model has collapsed if its logits' standard deviation per query, relative to their size, is lower."""


@dataclass(frozen=True)
class ValidationSet:
    source: str
    """A description of where the queries come from."""
    tasks: list[ScoringTask]
    qrels: Qrels
    """Empty for unjudged queries, until a teacher grades them."""
    first_stage: Run | None
    """None if the candidates come from a training set, which has no order."""
    relevance_level: int = 1

    @classmethod
    def from_collection(
        cls, source: str, collection: Collection, depth: int, query_count: int
    ) -> ValidationSet:
        """The top `depth` candidates of `query_count` queries. Those with several come first."""
        query_ids = sorted(collection.queries, key=stable_hash)[: 2 * query_count]
        first_stage = get_first_stage(collection.select_queries(query_ids), depth)
        tasks = sorted(ScoringTasks(collection, first_stage, depth), key=lambda task: len(task.passages) < 2)
        return cls(source, tasks, collection.qrels, first_stage, collection.relevance_level).limit_queries(
            query_count
        )

    @classmethod
    def from_groups(cls, groups: Iterable[Group]) -> ValidationSet:
        """Each query's own positives and negatives are its candidates."""
        tasks: dict[str, ScoringTask] = {}
        qrels: Qrels = {}
        for group in groups:
            task = tasks.setdefault(group.query_id, ScoringTask(group.query_id, group.query, {}))
            task.passages.update((passage.id, passage.text) for passage in group.passages)
            qrels.setdefault(group.query_id, {})[group.positive.id] = 1
        return cls(
            "held-out groups", [tasks[query_id] for query_id in sorted(tasks, key=stable_hash)], qrels, None
        )

    def limit_queries(self, query_count: int) -> ValidationSet:
        tasks = self.tasks[:query_count]
        qrels = {task.query_id: self.qrels[task.query_id] for task in tasks if self.qrels}
        return replace(self, tasks=tasks, qrels=qrels)

    def grade_with_logits(self, logits: Run, grader: str) -> ValidationSet:
        """Use a model's top five passages per query as judgments. `grader` describes that model."""
        qrels = {
            query_id: dict(zip(rank_passages(scores), _TEACHER_GRADES, strict=False))
            for query_id, scores in logits.items()
        }
        return replace(self, source=f"{self.source}, graded by {grader}", qrels=qrels, relevance_level=1)

    def rerank_first_stage(self, logits: Run) -> Run:
        """Unscored candidates keep their order, below the scored ones."""
        if not self.first_stage:
            return logits
        first_stage = {query_id: self.first_stage[query_id] for query_id in logits}
        return reorder.rerank_run(first_stage, logits, max(map(len, logits.values())))

    def evaluate_run(self, run: Run, measures: str | Sequence[str]) -> Evaluation:
        run = {query_id: run.get(query_id, {}) for query_id in self.qrels}
        return evaluate(self.qrels, run, measures, relevance_level=self.relevance_level)

    def evaluate_logits(self, logits: Run, measure: str) -> Evaluation | None:
        """None if the model has collapsed: its logits hardly differ between a query's candidates."""
        rows = [np.array(list(scores.values())) for scores in logits.values() if len(scores) > 1]
        if rows and np.mean([row.std() / max(1, np.abs(row).mean()) for row in rows]) < _COLLAPSE_THRESHOLD:
            return None
        return self.evaluate_run(self.rerank_first_stage(logits), measure)

    def score_model(self, options: ModelOptions, journal: Path | None = None) -> Run:
        """A saved model's logit for each candidate."""
        results = score_tasks(Reranker.from_model(options), self.tasks, journal)
        return group_logits_by_query(self.tasks, results)
