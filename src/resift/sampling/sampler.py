"""`resift.sample`: building training groups from judgments or a teacher, a first stage and a seed."""

import random
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from resift.cluster.executor import WorkerPool
from resift.data.collection import Collection
from resift.data.loading import load
from resift.data.options import ColumnNames, LabelMap
from resift.data.readers.detect import Source
from resift.data.trec import RunSource
from resift.errors import ResiftError
from resift.models.hub import find_local_directory
from resift.models.options import ModelOptions
from resift.outputs import OutputKind, claim_output
from resift.pipeline.journal import claim_journal
from resift.sampling.groups import Group, is_groups_file, write_groups
from resift.sampling.options import SamplingOptions, split_options
from resift.sampling.proposal import GroupProposal, propose_groups
from resift.sampling.summary import TrainingSet, summarize_groups
from resift.sampling.teacher import TeacherLoader, add_teacher_logits, make_teacher_loader

_DEFAULT_TEACHER_MARGIN = 0.2
_OUTPUT_KIND = OutputKind("training set", is_groups_file)


def sample(
    data: Source,
    output: str | Path | None = None,
    *,
    split: str | None = None,
    candidates: RunSource | None = None,
    relevance_level: int | None = None,
    language: str | None = None,
    columns: ColumnNames | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    executor: Executor | None = None,
    **options: Any,
) -> TrainingSet:
    """Sample training groups from the `train` split, or the only split, and write them to `output`.

    `data` and its options are those of `load`. The other keywords are the fields of `SamplingOptions` and,
    for the teacher, the options of `Reranker`. The teacher runs on the workers of `executor`, and its scores
    are saved in `output` + ".partial", from which an interrupted call resumes. `output` is a JSON Lines
    file; `overwrite` allows replacing a file that is not a training set.
    """
    if "model" in options:
        raise ResiftError("sample has no model option. To score the groups with a model, pass it as teacher.")
    sampling_options, model_options = split_options(options, SamplingOptions, ModelOptions)
    if executor is not None and not sampling_options.teacher:
        raise ResiftError("Workers run only the teacher. Add --teacher, or sample without workers.")
    workers = WorkerPool(executor)
    load_teacher = make_teacher_loader(sampling_options, model_options, workers)
    collection = load(
        data,
        split=split,
        candidates=candidates,
        relevance_level=relevance_level,
        language=language,
        columns=columns,
        label_map=label_map,
        encoding=encoding,
        purpose="train",
    )
    if not output:
        with workers:
            return sample_groups(collection, sampling_options, load_teacher)
    output_path = Path(output).expanduser()
    inputs = (*collection.input_paths, find_local_directory(sampling_options.teacher or ""))
    with claim_output(output_path, _OUTPUT_KIND, overwrite=overwrite, inputs=inputs), workers:
        journal = claim_journal(output_path, overwrite=overwrite, inputs=inputs) if load_teacher else None
        training_set = sample_groups(collection, sampling_options, load_teacher, journal)
        write_groups(training_set.groups, output_path)
        if journal:
            journal.unlink(missing_ok=True)
    return training_set


def sample_groups(
    collection: Collection,
    options: SamplingOptions,
    load_teacher: TeacherLoader | None = None,
    journal: Path | None = None,
) -> TrainingSet:
    """With the same seed, a sample with fewer queries or positives has a subset of a larger one's."""
    return build_training_set(propose_groups(collection, options), load_teacher, journal)


def build_training_set(
    proposal: GroupProposal, load_teacher: TeacherLoader | None, journal: Path | None
) -> TrainingSet:
    """The second step of sampling: apply the teacher, if any, and assign negatives to positives."""
    margin = 0.0
    if load_teacher:
        positives, negatives = add_teacher_logits(
            load_teacher(), proposal.queries, proposal.positives, proposal.negatives, journal
        )
        proposal = replace(proposal, positives=positives, negatives=negatives)
        margin = _compute_logit_margin(proposal)
        if not proposal.qrels:
            proposal = _label_by_teacher(proposal)
    groups = []
    dropped_count = 0
    for query_id in proposal.queries:
        query_groups, dropped_ids = _build_query_groups(proposal, query_id, margin)
        groups += query_groups
        dropped_count += len(dropped_ids)
    if not groups:
        raise ResiftError(
            f"No query of {proposal.collection_name} has a candidate. Check the corpus and --language."
        )
    summary = summarize_groups(groups, proposal.qrels, proposal.options, dropped_count)
    return TrainingSet(groups, summary, proposal.options)


def _compute_logit_margin(proposal: GroupProposal) -> float:
    """`teacher_margin` times the standard deviation of the logits, whose scale differs between teachers."""
    passage_lists = (*proposal.positives.values(), *proposal.negatives.values())
    logits = [passage.teacher or 0 for passages in passage_lists for passage in passages]
    fraction = proposal.options.teacher_margin
    return (_DEFAULT_TEACHER_MARGIN if fraction is None else fraction) * float(np.std(logits or 0))


def _label_by_teacher(proposal: GroupProposal) -> GroupProposal:
    """Make each query's passages with the highest logits its positives, and the others its negatives."""
    options = proposal.options
    positive_count = options.num_positives or 1
    labeled = replace(proposal, positives={}, negatives={})
    for query_id, top_candidates in proposal.positives.items():
        ranked = sorted(
            top_candidates + proposal.negatives[query_id], key=lambda passage: -(passage.teacher or 0)
        )
        labeled.positives[query_id] = ranked[:positive_count]
        labeled.negatives[query_id] = [
            passage
            for passage in ranked[positive_count:]
            if options.allows_top_negatives or passage not in top_candidates
        ]
        random.Random(f"{options.seed} taught {query_id}").shuffle(labeled.negatives[query_id])
    return labeled


def _build_query_groups(
    proposal: GroupProposal, query_id: str, margin: float
) -> tuple[list[Group], set[str]]:
    """Return one group per positive, and the ids of the negatives that were dropped from any of them.

    An unjudged negative is dropped if its logit exceeds the positive's minus `margin`. A negative is repeated
    only after all others have been used.
    """
    grades = proposal.qrels.get(query_id, {})
    queue = proposal.negatives[query_id]
    groups = []
    dropped_ids = set()
    for positive in proposal.positives[query_id]:
        false_negative_ids = {
            passage.id
            for passage in queue
            if passage.teacher is not None and positive.teacher is not None and passage.id not in grades
            if passage.teacher > positive.teacher - margin
        }
        negatives = [passage for passage in queue if passage.id not in false_negative_ids][
            : proposal.options.num_negatives
        ]
        queue = [passage for passage in queue if passage not in negatives] + negatives
        groups.append(Group(query_id, proposal.queries[query_id], positive, tuple(negatives)))
        dropped_ids |= false_negative_ids
    return groups, dropped_ids
