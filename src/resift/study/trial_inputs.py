"""The inputs of a trial. The driver collects them, so that a worker needs no access to data or models."""

import pickle
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import cast

from resift.cluster.assets import WorkerAsset
from resift.cluster.scorer import create_model_asset
from resift.sampling.proposal import GroupProposal, propose_groups
from resift.study.datasets import DatasetCache, EvaluationSets, Fold
from resift.study.plan import Trial

_ASSET_FILE_NAME = "evaluation_sets.pickle"


@dataclass(frozen=True)
class TrialInputs:
    evaluation_sets: WorkerAsset[EvaluationSets]
    model: WorkerAsset[str] | None
    teacher: WorkerAsset[str] | None
    proposal: GroupProposal | None
    """The passages to train on, which differ between trials and are much smaller than the corpus."""
    build_seconds: float


class TrialInputsBuilder:
    """Trials with the same evaluation sets or model share one asset, which each worker receives once."""

    def __init__(self, datasets: DatasetCache) -> None:
        self._datasets = datasets
        self._get_evaluation_asset = cache(self._create_evaluation_asset)
        self._get_model_asset = cache(create_model_asset)

    def build_inputs(self, trial: Trial) -> TrialInputs:
        start_time = time.perf_counter()
        model = trial.model_options
        teacher = trial.sampling_options.teacher
        proposal = None
        if trial.training_data:
            collection = self._datasets.get_fold_datasets(trial.fold).select_training_queries(
                trial.training_data
            )
            proposal = propose_groups(collection, trial.sampling_options)
        return TrialInputs(
            evaluation_sets=self._get_evaluation_asset(trial.fold, trial.depth),
            model=None if trial.kind == "first stage" else self._get_model_asset(model.model, model.revision),
            teacher=self._get_model_asset(teacher, None) if teacher else None,
            proposal=proposal,
            build_seconds=time.perf_counter() - start_time,
        )

    def _create_evaluation_asset(self, fold: Fold, depth: int) -> WorkerAsset[EvaluationSets]:
        sets = self._datasets.get_fold_datasets(fold).get_evaluation_sets(depth)
        return WorkerAsset(sets, lambda: {_ASSET_FILE_NAME: pickle.dumps(sets)}, _read_evaluation_sets)


def _read_evaluation_sets(directory: Path) -> EvaluationSets:
    return cast(EvaluationSets, pickle.loads((directory / _ASSET_FILE_NAME).read_bytes()))
