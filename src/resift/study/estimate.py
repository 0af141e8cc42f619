"""Estimating the size and the duration of trials."""

import tempfile
import timeit
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from resift.reranker import Reranker
from resift.sampling.groups import Group, Passage, check_learnable
from resift.sampling.options import SamplingOptions
from resift.sampling.sampler import sample_groups
from resift.study.datasets import DatasetCache
from resift.study.plan import Trial
from resift.study.spec import DataSpec
from resift.study.trial import DeviceOptions
from resift.training.options import compute_schedule
from resift.training.validation import ValidationSet

_TIMED_PAIR_COUNT = 32


class _SecondsPerPair(NamedTuple):
    training: float
    scoring: float
    teacher: float


class TrialEstimator:
    """Extrapolates from a few timed steps on this machine, assuming that no trial stops early."""

    def __init__(self, device_options: DeviceOptions, datasets: DatasetCache) -> None:
        self._device_options = device_options
        self._datasets = datasets
        self._timings: dict[tuple[Trial, str | None], _SecondsPerPair] = {}
        self._sizes: dict[tuple[DataSpec, SamplingOptions], tuple[int, int]] = {}

    def estimate_seconds(self, trial: Trial) -> float:
        if trial.kind == "first stage":
            return 0.0
        sets = self._datasets.get_fold_datasets(trial.fold).get_evaluation_sets(trial.depth)
        # Test sets that differ only in their judgments are scored once.
        test_tasks = {
            (task.query, tuple(task.passages)) for test in sets.tests.values() for task in test.tasks
        }
        test_pair_count = sum(len(passage_ids) for _, passage_ids in test_tasks)
        validation_pair_count = sum(len(task.passages) for task in sets.validation.tasks)
        key = replace(trial.to_untrained(), fold=replace(trial.fold, index=0)), trial.sampling_options.teacher
        if key not in self._timings:
            self._timings[key] = self._measure_timings(trial, sets.validation)
        timings = self._timings[key]
        if not trial.training_data:
            return (test_pair_count + validation_pair_count) * timings.scoring
        group_count, pair_count = self.estimate_size(trial)
        _, validation_steps = compute_schedule(group_count, trial.training_options)
        return (
            pair_count * (trial.training_options.epoch_count * timings.training + timings.teacher)
            + (test_pair_count + len(validation_steps) * validation_pair_count) * timings.scoring
        )

    def estimate_size(self, trial: Trial) -> tuple[int, int]:
        """Return the numbers of groups and of pairs, or raise if the training set cannot be sampled.

        They vary little between seeds and folds, so one sample stands for all.
        """
        assert trial.training_data
        options = replace(trial.sampling_options, seed=0, teacher=None)
        if (key := (trial.training_data, options)) not in self._sizes:
            collection = self._datasets.get_fold_datasets(trial.fold).select_training_queries(
                trial.training_data
            )
            if collection.qrels:
                groups = sample_groups(collection, options).groups
                check_learnable(groups)
                self._sizes[key] = len(groups), sum(len(group.passages) for group in groups)
            else:
                group_count = len(list(collection.queries)[: options.num_queries]) * (
                    options.num_positives or 1
                )
                self._sizes[key] = group_count, group_count * (1 + options.num_negatives)
        return self._sizes[key]

    def _measure_timings(self, trial: Trial, validation: ValidationSet) -> _SecondsPerPair:
        pairs = [(task.query, text) for task in validation.tasks for text in task.passages.values()]
        pairs = pairs[:: max(1, len(pairs) // _TIMED_PAIR_COUNT)][:_TIMED_PAIR_COUNT]
        queries = [(query, [text]) for query, text in pairs]
        groups = [Group("", query, Passage("", text), ()) for query, text in pairs]

        def time_per_pair(function: Callable[[], object]) -> float:
            return timeit.repeat(function, number=1, repeat=2)[-1] / len(
                pairs
            )  # The first call is a warm-up.

        with tempfile.TemporaryDirectory() as directory:
            job = self._device_options.create_job(trial, Path(directory))
            trainer = job.create_trainer(groups)
            reranker = Reranker.from_model(job.get_scoring_options(job.step_zero_directory))
            teacher = job.load_teacher().load_reranker() if job.load_teacher else None
            return _SecondsPerPair(
                training=time_per_pair(lambda: trainer.train_step(0, groups)),
                scoring=time_per_pair(lambda: list(reranker.score_queries(queries))),
                teacher=time_per_pair(lambda: list(teacher.score_queries(queries))) if teacher else 0.0,
            )
