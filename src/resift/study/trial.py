"""Running one trial."""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from resift.cache import create_temporary_entry
from resift.cluster.worker import get_thread_count
from resift.data.trec import Run
from resift.errors import ResiftError
from resift.evaluation.measures import JUDGED_MEASURE, Evaluation
from resift.models.options import ModelOptions
from resift.pipeline.scoring import score_tasks
from resift.reranker import Reranker
from resift.sampling.sampler import build_training_set
from resift.study.plan import Trial
from resift.study.store import TestSetResult, TrialResult
from resift.study.trial_inputs import TrialInputs
from resift.training.devices import has_bf16, select_training_device
from resift.training.fine_tuning import fine_tune
from resift.training.job import TrainingJob
from resift.training.validation import ValidationSet


@dataclass(frozen=True)
class DeviceOptions:
    """The hardware that trials run on. Each worker resolves it for its own machine."""

    device: str = "auto"
    threads: int | None = None

    def check_precision(self, precision: str) -> None:
        device = select_training_device(self._apply_to(ModelOptions()))
        if precision == "bf16" and not has_bf16(device):
            raise ResiftError(
                f"precision='bf16' is not supported by this {device.type}. Use fp32, or another machine."
            )

    def create_job(self, trial: Trial, directory: Path) -> TrainingJob:
        self.check_precision(trial.model_options.precision)
        return TrainingJob(
            directory, trial.sampling_options, trial.training_options, self._apply_to(trial.model_options)
        )

    def _apply_to(self, options: ModelOptions) -> ModelOptions:
        return replace(options, device=self.device, threads=self.threads or get_thread_count())


def run_trial(
    trial: Trial, directory: Path, device_options: DeviceOptions, inputs: TrialInputs
) -> TrialResult:
    """Train, select a checkpoint on the validation queries, and evaluate it on the test sets.

    A local trial resumes from `directory`. A remote one uses a temporary directory and does not resume.
    """
    start_time = time.perf_counter() - inputs.build_seconds
    sets = inputs.evaluation_sets.load()
    if not inputs.model:
        test_results = {
            name: TestSetResult(_evaluate_per_query(trial, test, test.first_stage or {}), {}, None)
            for name, test in sets.tests.items()
        }
        return TrialResult(None, test_results, None, {}, 0, 0.0)
    trial = replace(
        trial,
        sampling_options=replace(
            trial.sampling_options, teacher=inputs.teacher.load() if inputs.teacher else None
        ),
        model_options=replace(trial.model_options, model=inputs.model.load()),
    )
    is_remote = inputs.evaluation_sets.is_remote
    with create_temporary_entry("trials") if is_remote else nullcontext(directory) as job_directory:
        job_directory.mkdir(parents=True, exist_ok=True)
        job = device_options.create_job(trial, job_directory)
        model_directory = job.step_zero_directory
        training_set = None
        step_count = 0
        evaluation: Evaluation | None
        if inputs.proposal:
            training_set = build_training_set(
                inputs.proposal, job.load_teacher, job_directory / "teacher.scores"
            )
            result = fine_tune(job, training_set.groups, sets.validation)
            model_directory, evaluation = result.require_best()
            step_count = len(result.history.losses)
        else:
            logits = sets.validation.score_model(job.get_scoring_options(model_directory))
            evaluation = sets.validation.evaluate_logits(logits, trial.measures[0])
        return TrialResult(
            validation_score=evaluation.means[trial.measures[0]] if evaluation else None,
            tests=_evaluate_test_sets(trial, job.get_scoring_options(model_directory), sets.tests),
            training_set=training_set.to_dict() if training_set else None,
            settings=job.settings,
            step_count=step_count,
            seconds=time.perf_counter() - start_time,
        )


def _evaluate_test_sets(
    trial: Trial, model_options: ModelOptions, tests: Mapping[str, ValidationSet]
) -> dict[str, TestSetResult]:
    # `score_tasks` deduplicates, so test sets that differ only in their judgments are scored once.
    tasks = [task for test in tests.values() for task in test.tasks]
    task_scores = iter(score_tasks(Reranker.from_model(model_options), tasks))
    results = {}
    for name, test in tests.items():
        scores_by_query = {task.query_id: next(task_scores) for task in test.tasks}
        logits = {query_id: scores.logits for query_id, scores in scores_by_query.items()}
        truncated_count = sum(scores.truncated for scores in scores_by_query.values())
        per_query = _evaluate_per_query(trial, test, test.rerank_first_stage(logits))
        results[name] = TestSetResult(per_query, logits, truncated_count / sum(map(len, logits.values())))
    return results


def _evaluate_per_query(trial: Trial, test: ValidationSet, run: Run) -> dict[str, dict[str, float]]:
    return test.evaluate_run(run, [*trial.measures, JUDGED_MEASURE]).per_query
