"""The training set and the validation set of a job, from a collection or from a file of groups."""

from dataclasses import fields
from pathlib import Path

from resift.data.collection import Collection
from resift.data.splits import exclude_queries, make_query_key, normalize_text
from resift.errors import ResiftError
from resift.hashing import stable_hash
from resift.models.loading import Model, load_model
from resift.pipeline.scoring import ScoringTask, group_logits_by_query, score_tasks
from resift.sampling.groups import Group, Passage, read_groups
from resift.sampling.options import SamplingOptions
from resift.sampling.sampler import sample_groups
from resift.sampling.splits import (
    require_untrained_queries,
    select_validation_queries,
    select_validation_texts,
)
from resift.sampling.summary import TrainingSet, summarize_groups
from resift.training.job import TrainingJob
from resift.training.options import adapt_sampling_to_loss, compute_schedule
from resift.training.validation import ValidationSet

_MIN_VALIDATION_QUERIES = 50
_MAX_VALIDATION_QUERIES = 200
_VALIDATION_TOKEN_RATIO = 1.5
"""Maximum validation tokens per training token. Scoring them takes about half as long as the steps."""


def create_datasets(
    source: Path | Collection, dev: Collection | None, sampling_options: SamplingOptions, job: TrainingJob
) -> tuple[TrainingSet, ValidationSet]:
    """No validation query is in the training set, or among the starting model's training queries."""
    query_count = job.options.dev_queries or _MAX_VALIDATION_QUERIES
    if isinstance(source, Path):
        groups = _read_sampled_groups(source, sampling_options, job)
        training_set, validation_set = _split_groups(source, groups, dev, query_count, job)
    else:
        sampling_options = adapt_sampling_to_loss(sampling_options, job.options)
        dev_source, dev = select_validation_queries(source, dev, query_count, job.start.training_queries)
        validation_set = ValidationSet.from_collection(dev_source, dev, job.options.dev_depth, query_count)
        source = exclude_queries(source, (task.query for task in validation_set.tasks))
        training_set = sample_groups(
            source, sampling_options, job.load_teacher, job.directory / "teacher.scores"
        )
    # Fewer validation queries save time, but only a dev split or `num_queries` leaves any to spare.
    if not job.options.dev_queries and (validation_set.source == "dev" or sampling_options.num_queries):
        validation_set = validation_set.limit_queries(
            _choose_query_count(training_set.groups, validation_set, job)
        )
    if job.load_teacher and not validation_set.qrels:
        results = score_tasks(job.load_teacher(), validation_set.tasks, job.directory / "grades.scores")
        logits = group_logits_by_query(validation_set.tasks, results)
        validation_set = validation_set.grade_with_logits(logits, "the teacher")
    return training_set, validation_set


def _read_sampled_groups(path: Path, sampling_options: SamplingOptions, job: TrainingJob) -> list[Group]:
    for option in fields(SamplingOptions):
        if option.name != "seed" and getattr(sampling_options, option.name) != option.default:
            raise ResiftError(f"{path} is already sampled. Pass {option.name} to `resift sample` instead.")
    groups = read_groups(path)
    passages = (passage for group in groups for passage in group.passages)
    if job.options.requires_teacher and any(passage.teacher is None for passage in passages):
        raise ResiftError(
            f"loss={job.options.loss!r} requires teacher scores, which {path} lacks. "
            "Sample it with --teacher."
        )
    return groups


def _split_groups(
    path: Path, groups: list[Group], dev: Collection | None, query_count: int, job: TrainingJob
) -> tuple[TrainingSet, ValidationSet]:
    if dev:
        dev = require_untrained_queries(dev, job.start.training_queries)
        validation_set = ValidationSet.from_collection("dev", dev, job.options.dev_depth, query_count)
    else:
        texts = select_validation_texts(
            (group.query for group in groups), query_count, job.start.training_queries
        )
        validation_set = ValidationSet.from_groups(
            group for group in groups if normalize_text(group.query) in texts
        )
    validation_keys = {make_query_key(task.query) for task in validation_set.tasks}
    if not (groups := [group for group in groups if make_query_key(group.query) not in validation_keys]):
        raise ResiftError(
            f"Every query of {path} is also a validation query. Use a --dev with other queries."
        )
    return TrainingSet(groups, summarize_groups(groups, {}), None), validation_set


def _choose_query_count(groups: list[Group], validation_set: ValidationSet, job: TrainingJob) -> int:
    """The number of validation queries. It depends on token counts and not on time, so it is reproducible."""

    def count_tokens(model: Model, pairs: list[tuple[str, str]]) -> int:
        return len(model.tokenizer(pairs).sequences.input_ids)

    sampled_groups = groups[:: max(1, len(groups) // 50)]
    training_pairs = [(group.query, passage.text) for group in sampled_groups for passage in group.passages]
    tokens_per_group = count_tokens(job.step_zero_model, training_pairs) / len(sampled_groups)
    tasks = validation_set.tasks[:20]
    pairs = [(task.query, text) for task in tasks for text in task.passages.values()]
    validation_tokens = len(compute_schedule(len(groups), job.options).validation_steps) * count_tokens(
        job.step_zero_model, pairs
    )
    if not job.start.new_head:
        validation_tokens += count_tokens(load_model(job.get_scoring_options(job.baseline_directory)), pairs)
    token_budget = _VALIDATION_TOKEN_RATIO * tokens_per_group * len(groups) * job.options.epoch_count
    return max(_MIN_VALIDATION_QUERIES, int(token_budget / (validation_tokens / len(tasks))))


def compute_data_digest(groups: list[Group], validation_set: ValidationSet) -> str:
    """The hash that decides whether an unfinished job may resume.

    Stored jobs contain it, so the hashed text is a file format, independent of today's class and field names.
    """
    group_hashes = [stable_hash(_serialize_group(group)) for group in groups]
    return stable_hash(group_hashes, list(map(_serialize_task, validation_set.tasks)), validation_set.qrels)


def _serialize_passage(passage: Passage) -> str:
    return f"Passage(id={passage.id!r}, text={passage.text!r}, teacher={passage.teacher!r})"


def _serialize_group(group: Group) -> str:
    negatives = ", ".join(map(_serialize_passage, group.negatives))
    if len(group.negatives) == 1:
        negatives += ","
    return (
        f"Group(query_id={group.query_id!r}, query={group.query!r}, "
        f"positive={_serialize_passage(group.positive)}, negatives=({negatives}))"
    )


def _serialize_task(task: ScoringTask) -> str:
    return f"Task(query_id={task.query_id!r}, query={task.query!r}, passages={task.passages!r})"
