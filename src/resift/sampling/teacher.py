"""The teacher: a model whose logits label passages and identify likely false negatives."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from resift.cluster.executor import WorkerPool
from resift.cluster.scorer import PoolScorer
from resift.models.options import ModelOptions
from resift.pipeline.scoring import ScoringTask, group_logits_by_query, score_tasks
from resift.sampling.groups import PassagesByQuery
from resift.sampling.options import SamplingOptions

type TeacherLoader = Callable[[], PoolScorer]


def make_teacher_loader(
    sampling_options: SamplingOptions, model_options: ModelOptions, workers: WorkerPool | None = None
) -> TeacherLoader | None:
    """A function that loads the teacher on its first call, or None if `sampling_options` names no teacher."""
    if not sampling_options.teacher:
        return None
    return cache(partial(PoolScorer, replace(model_options, model=sampling_options.teacher), workers))


def add_teacher_logits(
    teacher: PoolScorer,
    queries: Mapping[str, str],
    positives: PassagesByQuery,
    negatives: PassagesByQuery,
    journal: Path | None,
) -> list[PassagesByQuery]:
    """Return copies of `positives` and `negatives` in which every passage has the teacher's logit."""
    tasks = [
        ScoringTask(
            query_id,
            query,
            {passage.id: passage.text for passage in positives[query_id] + negatives[query_id]},
        )
        for query_id, query in queries.items()
    ]
    logits = group_logits_by_query(tasks, score_tasks(teacher, tasks, journal))
    return [
        {
            query_id: [replace(passage, teacher=logits[query_id][passage.id]) for passage in passages]
            for query_id, passages in passages_by_query.items()
        }
        for passages_by_query in (positives, negatives)
    ]
