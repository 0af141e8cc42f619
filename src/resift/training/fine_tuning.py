"""`train`, from data and a starting model to a model directory, and `fine_tune`, which studies also call."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from resift.data.collection import Collection
from resift.data.loading import load
from resift.data.options import ColumnNames, LabelMap
from resift.data.readers.detect import Source
from resift.data.trec import Run, RunSource
from resift.errors import ResiftError, require_extra
from resift.evaluation.measures import Evaluation, parse_measures
from resift.models.options import ModelOptions
from resift.models.training_queries import TrainingQueries, hash_queries, write_training_queries
from resift.progress import log
from resift.sampling.groups import Group, check_learnable, is_groups_file
from resift.sampling.options import SamplingOptions, split_options
from resift.sampling.summary import TrainingSet
from resift.training.migration import LEGACY_MAX_WINDOWS, hide_dev_variants, map_splits, order_as_legacy_job
from resift.training.options import TrainingOptions, compute_schedule
from resift.training.validation import ValidationSet
from resift.training.work_directory import WorkDirectory, open_work_directory

with require_extra("train", "Training"):
    import matplotlib  # noqa: F401  Fail now, and not when the learning curve is drawn after training.

    from resift.training import small_data
    from resift.training.datasets import compute_data_digest, create_datasets
    from resift.training.distributed import DistributedContext, join_process_group
    from resift.training.job import TrainingJob
    from resift.training.loop import LOG_FILE, get_best_directory, run_training_loop
    from resift.training.model_card import write_model_card
    from resift.training.replica import broadcast_job, run_replica
    from resift.training.results import REJECTED_DIRECTORY, FineTuneResult, TrainResult, compare_stages
    from resift.training.score_scale import refit_score_scale


def train(
    data: Source,
    output: str | Path,
    *,
    dev: Source | None = None,
    split: str | None = None,
    candidates: RunSource | None = None,
    relevance_level: int | None = None,
    language: str | None = None,
    columns: ColumnNames | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> TrainResult:
    """Fine-tune a model on a collection, or on a file that `sample` wrote, and save the best as `output`.

    The other keywords are those of `Reranker` (`model`, `max_length`, `long`, ...), of `SamplingOptions` and
    of `TrainingOptions`. `dev` is a collection to validate on, instead of the data's own `dev` split or
    held-out queries. `relevance_level`, `language`, `columns`, `label_map` and `encoding` apply to both
    `data` and `dev`. An unfinished job is stored in `output` + ".partial", from which the same call resumes.

    Under torchrun or `accelerate launch`, the processes share each batch. The call returns in the process of
    rank 0, which writes the output. The other processes exit when the job ends.
    """
    start_time = time.perf_counter()
    all_options = split_options(options, SamplingOptions, TrainingOptions, ModelOptions)
    _, training_options, model_options = all_options
    read_options = {
        "relevance_level": relevance_level,
        "language": language,
        "columns": columns,
        "label_map": label_map,
        "encoding": encoding,
    }
    with join_process_group(model_options) as context:
        if not context.is_main:
            run_replica(context, model_options)
        parse_measures(training_options.measure)
        source, dev_collection = _load_data(data, dev, split, candidates, read_options)
        with open_work_directory(
            Path(output), overwrite, _list_paths(source, dev_collection)
        ) as work_directory:
            job, training_set, validation_set = _prepare_job(
                work_directory, source, dev_collection, *all_options
            )
            stages, start_logits = _evaluate_baselines(job, validation_set)
            fine_tuned = fine_tune(job, training_set.groups, validation_set, context)
            trained_directory = None
            score_shift = None
            if fine_tuned.best_directory:
                best_directory, stages["trained"] = fine_tuned.require_best()
                trained_directory = work_directory.clear_subdirectory("refitted")
                shutil.copytree(best_directory, trained_directory)
                logits = validation_set.score_model(job.get_scoring_options(best_directory))
                score_shift = refit_score_scale(trained_directory, logits, start_logits, validation_set)
            elif "start" not in stages:
                work_directory.clear_contents()  # There is no model to keep, and nothing to resume.
                fine_tuned.require_best()  # Raises, with the cause of the collapse.
            result = TrainResult(
                output=Path(output),
                data=source.name,
                split=None if isinstance(source, Path) else source.split,
                training_set=training_set,
                start=job.start,
                settings=fine_tuned.settings | {"processes": context.world_size},
                validation=validation_set.source,
                comparison=compare_stages(stages, validation_set.relevance_level),
                history=fine_tuned.history,
                planned_steps=compute_schedule(len(training_set.groups), job.options).step_count,
                seconds=time.perf_counter() - start_time,
                score_shift=score_shift,
            )
            model_directory = work_directory.clear_subdirectory("finished")
            _write_model(result, job, validation_set, trained_directory, model_directory)
            work_directory.move_to_output(model_directory)
    return result


def fine_tune(
    job: TrainingJob,
    groups: Sequence[Group],
    validation_set: ValidationSet,
    context: DistributedContext | None = None,
) -> FineTuneResult:
    """Train the job's initial model, or resume from the state in its directory.

    With several processes, the main one calls this and the others call `run_replica`.
    """
    check_learnable(groups)
    job.load_teacher = None  # Frees its memory for training.
    if job.options.start_weight:
        groups = job.add_start_logits(groups)
    trainer = job.create_trainer(groups, context)
    if trainer.context.world_size > 1:
        broadcast_job(job, trainer, groups, validation_set)
    history = run_training_loop(trainer, groups, validation_set, job.directory)
    return FineTuneResult(history, job.settings, get_best_directory(job.directory, history))


def _load_data(
    data: Source,
    dev: Source | None,
    split: str | None,
    candidates: RunSource | None,
    read_options: dict[str, Any],
) -> tuple[Path | Collection, Collection | None]:
    """The training collection or the path of a file of groups, and the `dev` collection."""
    if not is_groups_file(data):
        source: Path | Collection = load(
            data, split=split, candidates=candidates, purpose="train", **read_options
        )
    elif split or candidates is not None or (dev is None and any(read_options.values())):
        raise ResiftError(f"{data} is already sampled. Pass the data options to `resift sample` instead.")
    else:
        source = Path(str(data)).expanduser()
    return source, None if dev is None else load(dev, purpose="validate", **read_options)


def _list_paths(source: Path | Collection, dev: Collection | None) -> list[Path | None]:
    """The inputs, which the output must not replace."""
    paths = (source,) if isinstance(source, Path) else source.input_paths
    return [*paths, dev.path if dev else None]


def _prepare_job(
    work_directory: WorkDirectory,
    source: Path | Collection,
    dev: Collection | None,
    sampling_options: SamplingOptions,
    options: TrainingOptions,
    model_options: ModelOptions,
) -> tuple[TrainingJob, TrainingSet, ValidationSet]:
    """Export the starting model, sample the data, and check both against any unfinished job."""
    job_source = source
    job_dev = dev
    job_options = options
    keeps_old_defaults = work_directory.predates_small_data_defaults
    if work_directory.has_legacy_state:
        if not isinstance(source, Path):
            job_source = map_splits(hide_dev_variants(source), order_as_legacy_job)
        job_dev = dev and order_as_legacy_job(dev)
        job_options = replace(options, max_windows=options.max_windows or LEGACY_MAX_WINDOWS)
    model_inputs = {name: getattr(model_options, name) for name in ("model", "label", "max_length", "long")}
    # batch_tokens may change between runs: it changes no result, and lowering it saves memory.
    work_directory.record_inputs(
        sampling_options.to_dict() | job_options.to_dict() | model_inputs | {"batch_tokens": None}
    )
    job = TrainingJob(work_directory.path, sampling_options, job_options, model_options)
    if keeps_old_defaults and (model_options.precision, job.precision) == ("auto", "int8"):
        job.precision = "fp32"
    work_directory.record_inputs({"precision": job.precision})
    model_key = job.start.fingerprint
    if prompt := job.step_zero_model.prompt:  # The fingerprint does not cover it.
        model_key += f" {prompt.name}"
        work_directory.record_inputs({"instruction": job.step_zero_model.instruction})
    job_sampling = sampling_options
    if not keeps_old_defaults and not isinstance(job_source, Path):
        job_sampling = small_data.adapt_sampling(sampling_options, job_source, job)
    training_set, validation_set = create_datasets(job_source, job_dev, job_sampling, job)
    if not keeps_old_defaults:
        job.options = small_data.adapt_training(options, training_set, job)
    digest = compute_data_digest(training_set.groups, validation_set)
    work_directory.record_inputs({"the data": digest, "the starting model": model_key})
    if not keeps_old_defaults:  # An unset option is stored like its general default, but may differ from it.
        schedule = f"{job.options.epoch_count} epochs, {job.options.groups_per_step} groups per step"
        work_directory.record_inputs({"the schedule": schedule})
    # `overwrite` may have discarded the job, and its defaults with it.
    if keeps_old_defaults and not work_directory.has_state:
        return _prepare_job(work_directory, source, dev, sampling_options, options, model_options)
    if job_options != options:
        log.warning(
            "This job began with max_windows=%d, the default of resift 0.1.0, and keeps it.",
            LEGACY_MAX_WINDOWS,
        )
    if job.options.frozen_layers and options.frozen_layers is None:
        log.info(
            "The training set is small, so the lowest %d layers stay unchanged.", job.options.frozen_layers
        )
    log.info(
        "%s\nValidating on %d queries (%s).", training_set, len(validation_set.tasks), validation_set.source
    )
    return job, training_set, validation_set


def _evaluate_baselines(
    job: TrainingJob, validation_set: ValidationSet
) -> tuple[dict[str, Evaluation], Run | None]:
    """Evaluate the first stage, if any, and the starting model at its own `max_length`, if it has a head.

    The second result is the starting model's logits, if it was evaluated.
    """
    baselines = {}
    start_logits = None
    measure = job.options.measure
    if validation_set.first_stage:
        baselines["first stage"] = validation_set.evaluate_run(validation_set.first_stage, measure)
    if not job.start.new_head:
        options = job.get_scoring_options(job.baseline_directory)
        logits = validation_set.score_model(options, job.directory / "start.scores")
        if evaluation := validation_set.evaluate_logits(logits, measure):
            baselines["start"] = evaluation
            start_logits = logits
    for name, evaluation in baselines.items():
        log.info("Baseline (%s): %s %.4f.", name, measure, evaluation.means[measure])
    return baselines, start_logits


def _write_model(
    result: TrainResult,
    job: TrainingJob,
    validation_set: ValidationSet,
    best_directory: Path | None,
    model_directory: Path,
) -> None:
    """Files are copied and not moved, so that the job can resume if it is killed at any point."""
    # Validation also chooses between the starting model and the checkpoint, so it biases either.
    validation_hashes = hash_queries(task.query for task in validation_set.tasks)
    start_queries = job.start.training_queries | TrainingQueries(validation_hashes=validation_hashes)
    if result.kept == "start":
        shutil.copytree(job.baseline_directory, model_directory)
        write_training_queries(start_queries, model_directory)
    if best_directory:
        trained_directory = model_directory / (REJECTED_DIRECTORY if result.kept == "start" else "")
        shutil.copytree(best_directory, trained_directory)
        new_queries = TrainingQueries(hash_queries(group.query for group in result.training_set.groups))
        write_training_queries(start_queries | new_queries, trained_directory)
    shutil.copyfile(job.directory / LOG_FILE, model_directory / LOG_FILE)
    write_model_card(result, model_directory)
