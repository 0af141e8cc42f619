"""A collection's queries through each stage of ranking, and the measures of those stages."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from resift.data.collection import Collection
from resift.data.query_store import QueryStore
from resift.data.trec import Qrels, Run, RunView
from resift.evaluation.comparison import Comparison, run_paired_tests
from resift.evaluation.measures import Evaluation, measure_run, parse_measures, validate_qrels
from resift.pipeline import reorder
from resift.pipeline.candidates import ScoringTasks, iterate_first_stage
from resift.pipeline.journal import TaskScores
from resift.pipeline.options import DEFAULT_DEPTH
from resift.ranking.settings import RankingSettings

FIRST_STAGE = "first stage"


class QuerySet:
    """A collection's queries with their first stage and, once they are scored, their logits.

    These and the stages are `QueryStore`s, so memory does not grow with the number of pairs.
    """

    def __init__(self, collection: Collection, depth: int | None) -> None:
        """With `depth=None`, all of the collection's own candidates are scored."""
        self.collection = collection
        self.first_stage = QueryStore(iterate_first_stage(collection, depth or DEFAULT_DEPTH))
        self.depth = max(map(len, self.first_stage.values())) if depth is None else depth
        self.tasks = ScoringTasks(collection, self.first_stage, self.depth)
        self.scores: Mapping[str, TaskScores] = {}

    @property
    def logits(self) -> Run:
        return {query_id: scores.logits for query_id, scores in self.scores.items()}

    def build_stages(self, settings: RankingSettings, *, show_fusion: bool = False) -> dict[str, RunView]:
        """The run after each step that `settings` has. `show_fusion` includes a fusion with weight 0."""
        stages = defaultdict[str, QueryStore[dict[str, float]]](QueryStore)
        for query_id, hits in self.first_stage.items():
            first_stage = {query_id: hits}
            logits = {query_id: self.scores[query_id].logits}
            run = reorder.rerank_run(first_stage, logits, self.depth)
            stages["re-ranked"].update(run)
            if settings.fuse_weight or show_fusion:
                fusion_input = reorder.get_fusion_input(first_stage, settings.fuse_by)
                run = reorder.rerank_run(fusion_input, logits, self.depth, settings.fuse_weight)
                stages["fused"].update(run)
            if settings.min_score:
                stages["filtered"].update(
                    reorder.filter_run(run, first_stage, logits, replace(settings, top_k=None))
                )
        return {FIRST_STAGE: self.first_stage, **stages}

    def compare_stages(
        self, stages: Mapping[str, RunView], qrels: Qrels, measures: str | Sequence[str]
    ) -> Comparison:
        """Measure each stage and the ceiling, and test each stage against the first on the first measure."""
        relevance_level = self.collection.relevance_level
        parsed_measures = parse_measures(measures, relevance_level)

        def measure_stage(stage: RunView) -> Evaluation:
            judged_run = QueryStore((query_id, stage.get(query_id, {})) for query_id in qrels)
            return measure_run(validate_qrels(qrels), judged_run, parsed_measures, judged_ids=qrels)

        evaluations = {name: measure_stage(stage) for name, stage in stages.items()}
        differences = run_paired_tests(evaluations, list(parsed_measures)[:1])
        if self.depth:
            ceiling = QueryStore[dict[str, float]]()
            for query_id, hits in self.first_stage.items():
                ceiling.update(reorder.compute_ceiling({query_id: hits}, qrels, self.depth))
            evaluations["ceiling"] = measure_stage(ceiling)
        return Comparison(evaluations, differences, relevance_level)
