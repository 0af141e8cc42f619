"""`compress`, from a collection and a re-ranker to a faster model directory."""

import shutil
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from resift.cluster.scorer import PoolScorer
from resift.compression.datasets import CompressionData, plan_distillation, prepare_data
from resift.compression.options import CompressionOptions
from resift.data.collection import Collection
from resift.data.loading import load
from resift.data.options import ColumnNames, LabelMap
from resift.data.readers.detect import Source
from resift.data.trec import Run, RunSource
from resift.errors import ResiftError, require_extra
from resift.evaluation.comparison import Comparison, run_paired_tests
from resift.evaluation.measures import parse_measures
from resift.hashing import stable_hash
from resift.models.loading import load_model
from resift.models.options import ModelOptions
from resift.models.training_queries import TrainingQueries, hash_queries, write_training_queries
from resift.progress import log
from resift.sampling.groups import is_groups_file
from resift.sampling.options import SamplingOptions, split_options
from resift.sampling.sampler import sample_groups
from resift.sampling.summary import TrainingSet
from resift.training.validation import ValidationSet
from resift.training.work_directory import WorkDirectory, open_work_directory

with require_extra("train", "Compression"):
    from resift.compression import pruning, speed
    from resift.compression.results import CompressResult, compute_agreement, write_model_card
    from resift.compression.structure import Plan, check_prunable, get_layer_sizes
    from resift.training.datasets import compute_data_digest
    from resift.training.devices import select_training_device
    from resift.training.export import export_baseline
    from resift.training.fine_tuning import fine_tune
    from resift.training.job import TrainingJob
    from resift.training.loop import LOG_FILE
    from resift.training.results import FineTuneResult
    from resift.training.score_scale import refit_score_scale


def compress(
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
) -> CompressResult:
    """Prune a re-ranker to `speedup` times its speed on this CPU, distill it on `data`, and save `output`.

    The other keywords are those of `Reranker` (`model`, `max_length`, ...) and of `CompressionOptions`.
    `data`, `dev` and their options are as in `train`, but judgments are optional. An unfinished job is stored
    in `output` + ".partial", from which the same call resumes.
    """
    compression_options, model_options = split_options(options, CompressionOptions, ModelOptions)
    parse_measures(compression_options.measure)
    select_training_device(model_options)
    check_prunable(load_model(model_options))
    if compression_options.teacher:
        load_model(ModelOptions(compression_options.teacher, max_length=model_options.max_length))
    if is_groups_file(data):
        raise ResiftError(f"{data} is a sampled training set. Pass the collection that it was sampled from.")
    load_split = partial(
        load,
        relevance_level=relevance_level,
        language=language,
        columns=columns,
        label_map=label_map,
        encoding=encoding,
    )
    collection = load_split(data, split=split, candidates=candidates, purpose="train")
    dev_collection = load_split(dev, purpose="validate") if dev is not None else None
    inputs = (*collection.input_paths, dev_collection.path if dev_collection else None)
    with open_work_directory(Path(output), overwrite, inputs) as work_directory:
        job = _CompressionJob(work_directory, collection, dev_collection, compression_options, model_options)
        return job.run_stages(Path(output))


class _CompressionJob:
    """Each stage reuses what an earlier, unfinished run saved in the work directory."""

    def __init__(
        self,
        work_directory: WorkDirectory,
        collection: Collection,
        dev: Collection | None,
        options: CompressionOptions,
        model_options: ModelOptions,
    ) -> None:
        self._start_time = time.perf_counter()
        self._work_directory = work_directory
        self._directory = work_directory.path
        self._options = options
        names = ("model", "label", "max_length", "long", "prompt", "instruction")
        work_directory.record_inputs(asdict(options) | {name: getattr(model_options, name) for name in names})
        self._start = export_baseline(model_options, self._directory / "original", options.seed)
        work_directory.record_inputs({"the original model": self._start.fingerprint})
        self._original_options = replace(
            model_options, model=str(self._directory / "original"), revision=None, label=None, engine="auto"
        )
        self._data: CompressionData = prepare_data(collection, dev, options, self._start.training_queries)
        # Pruning and distillation read only the first window of a pair.
        self._truncating_original = speed.load_timing_scorer(replace(self._original_options, long="truncate"))

    def run_stages(self, output: Path) -> CompressResult:
        options = self._options
        plan, pruned_directory = self._prune_original()
        sampling_options, training_options = plan_distillation(
            self._data, self._truncating_original.model, options
        )
        student_options = replace(self._original_options, model=str(pruned_directory))
        job = TrainingJob(self._directory, sampling_options, training_options, student_options, dropout=False)
        original_logits = self._score_original()
        validation_set = self._grade_validation_set(original_logits)
        directory = job.step_zero_directory
        logits = validation_set.score_model(
            job.get_scoring_options(directory), self._directory / "pruned.scores"
        )
        stages = {
            name: validation_set.evaluate_run(validation_set.rerank_first_stage(run), options.measure)
            for name, run in (("original", original_logits), ("pruned", logits))
        }
        log.info(
            "After pruning: validation %s %.4f.", options.measure, stages["pruned"].means[options.measure]
        )
        kept: Literal["pruned", "distilled"] = "pruned"
        training_set = None
        distillation = None
        if options.training_tokens:
            training_set, distillation = self._distill_student(job, sampling_options, validation_set)
        if distillation and distillation.best_directory:
            best_directory, stages["distilled"] = distillation.require_best()
            if stages["distilled"].means[options.measure] >= stages["pruned"].means[options.measure]:
                kept = "distilled"
                directory = best_directory
                logits = validation_set.score_model(job.get_scoring_options(directory))
        model_directory = shutil.copytree(directory, self._work_directory.clear_subdirectory("finished"))
        score_shift = refit_score_scale(model_directory, logits, original_logits, validation_set)
        # Against its own grades, the original is perfect and any other model is significantly worse.
        is_self_graded = not (self._data.validation_set.qrels or options.teacher)
        tests = [] if is_self_graded else run_paired_tests(stages)
        result = CompressResult(
            output=output,
            data=self._data.collection.name,
            split=self._data.collection.split,
            start=self._start,
            options=options,
            original_sizes=get_layer_sizes(self._truncating_original.model),
            plan=plan,
            speedup=self._measure_speedup(model_directory),
            agreement=compute_agreement(logits, original_logits),
            kept=kept,
            validation=validation_set.source,
            comparison=Comparison(stages, tests, validation_set.relevance_level),
            score_shift=score_shift,
            training_set=training_set,
            distillation=distillation,
            seconds=time.perf_counter() - self._start_time,
        )
        self._write_output(result, model_directory)
        return result

    def _prune_original(self) -> tuple[Plan, Path]:
        """The plan depends on timings, so a resumed job must reuse the pruned model."""
        original = self._truncating_original
        pairs = self._data.sample_pairs
        speedup = self._options.speedup
        key = stable_hash(self._start.fingerprint, original.model.max_length, speedup, pairs)
        self._work_directory.record_inputs({"the sample of the data": key})
        directory = self._directory / f"pruned-{key}"
        if not directory.exists():
            costs = pruning.fit_cost_model(original, speedup, pairs, self._directory / "probes")
            self._score_original()  # Its journal makes the work directory outlast an interruption.
            pruning.prune_model(original, costs, speedup, pairs, directory)
        return pruning.read_plan(directory), directory / pruning.MODEL_DIRECTORY

    def _score_original(self) -> Run:
        return self._data.validation_set.score_model(
            self._original_options, self._directory / "original.scores"
        )

    def _get_teacher_options(self) -> ModelOptions:
        original = self._original_options
        if not self._options.teacher:
            return original
        return ModelOptions(
            self._options.teacher,
            device=original.device,
            precision=original.precision,
            max_length=original.max_length,
            long=original.long,
            threads=original.threads,
        )

    def _grade_validation_set(self, original_logits: Run) -> ValidationSet:
        validation_set = self._data.validation_set
        if validation_set.qrels:
            return validation_set
        if not self._options.teacher:
            return validation_set.grade_with_logits(original_logits, "the original")
        logits = validation_set.score_model(self._get_teacher_options(), self._directory / "grades.scores")
        return validation_set.grade_with_logits(logits, "the teacher")

    def _distill_student(
        self, job: TrainingJob, sampling_options: SamplingOptions, validation_set: ValidationSet
    ) -> tuple[TrainingSet, FineTuneResult]:
        load_teacher = partial(PoolScorer, replace(self._get_teacher_options(), long="truncate"))
        training_set = sample_groups(
            self._data.collection, sampling_options, load_teacher, self._directory / "teacher.scores"
        )
        self._work_directory.record_inputs(
            {
                "precision": job.settings["precision"],
                "the data": compute_data_digest(training_set.groups, validation_set),
                "the starting model": job.start.fingerprint,
            }
        )
        summary = training_set.summary
        log.info("Distilling on %d queries, %g pairs per query.", summary.queries, summary.pairs_per_query)
        return training_set, fine_tune(job, training_set.groups, validation_set)

    def _measure_speedup(self, model_directory: Path) -> float:
        tasks = self._data.validation_set.tasks
        # By rank, so that the sample covers many queries.
        ranked = (
            (rank, task.query, text) for task in tasks for rank, text in enumerate(task.passages.values())
        )
        pairs = [(query, text) for _, query, text in sorted(ranked, key=lambda item: item[0])]
        compressed_options = replace(self._original_options, model=str(model_directory))
        scorers = list(map(speed.load_timing_scorer, (self._original_options, compressed_options)))
        timing_pairs = pruning.take_pairs(self._truncating_original.model, pairs, pruning.TIMING_TOKENS)
        original_seconds, seconds = speed.measure_seconds(scorers, timing_pairs)
        return original_seconds / seconds

    def _write_output(self, result: CompressResult, model_directory: Path) -> None:
        groups = result.training_set.groups if result.training_set else []
        trained_queries = [query for query, _ in self._data.sample_pairs] + [group.query for group in groups]
        validation_queries = (task.query for task in self._data.validation_set.tasks)
        new_queries = TrainingQueries(hash_queries(trained_queries), hash_queries(validation_queries))
        write_training_queries(self._start.training_queries | new_queries, model_directory)
        if result.distillation:
            shutil.copyfile(self._directory / LOG_FILE, model_directory / LOG_FILE)
        write_model_card(result, model_directory)
        self._work_directory.move_to_output(model_directory)
