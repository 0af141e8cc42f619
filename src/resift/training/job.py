"""A starting model, exported to a directory and ready for `fine_tune`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from resift.errors import ResiftError
from resift.models.loading import load_model
from resift.models.options import ModelOptions
from resift.pipeline.scoring import ScoringTask, score_tasks
from resift.reranker import Reranker
from resift.sampling.groups import Group
from resift.sampling.options import SamplingOptions
from resift.sampling.teacher import make_teacher_loader
from resift.training.devices import make_scoring_options, select_training_device, select_training_precision
from resift.training.distributed import DistributedContext
from resift.training.export import export_baseline, export_step_zero
from resift.training.options import TrainingOptions, compute_schedule
from resift.training.trainer import Trainer

STEP_ZERO_DIRECTORY = "initial"


class TrainingJob:
    """`baseline_directory` holds the starting model with its own settings, which is the baseline.

    `step_zero_directory` holds the model at step 0: the same weights, with the `max_length`, `long` and
    merger of training.
    """

    def __init__(
        self,
        directory: Path,
        sampling_options: SamplingOptions,
        options: TrainingOptions,
        model_options: ModelOptions,
        dropout: bool = True,
    ) -> None:
        self._dropout = dropout
        self.directory = directory
        self.baseline_directory = directory / "start"
        self.step_zero_directory = directory / STEP_ZERO_DIRECTORY
        self._seed = sampling_options.seed
        self._model_options = model_options
        self._allows_int8 = model_options.precision in ("auto", "int8")
        self._device = select_training_device(model_options)
        self.start = export_baseline(model_options, self.baseline_directory, self._seed)
        export_step_zero(
            self.baseline_directory, self.step_zero_directory, model_options, options, self._seed
        )
        self.step_zero_model = load_model(ModelOptions(str(self.step_zero_directory)), options.window_limit)
        self.precision = select_training_precision(
            model_options.precision, self.step_zero_model, self._device
        )
        self._check_options(options)
        default_rate = 5e-5 if self.start.new_head else 2e-5
        self.options = replace(options, learning_rate=options.learning_rate or default_rate)
        # The teacher uses the requested length, but not the student's revision, label or merger.
        teacher_options = ModelOptions(
            device=str(self._device),
            precision=model_options.precision,
            max_length=model_options.max_length,
            long=None if model_options.long == "learned" else model_options.long,
            threads=model_options.threads,
        )
        self.load_teacher = make_teacher_loader(sampling_options, teacher_options)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings in effect, with every default resolved."""
        model = self.step_zero_model
        return self.options.to_dict() | {
            "max_length": model.max_length,
            "long": model.long,
            **({"prompt": model.prompt.name, "instruction": model.instruction} if model.prompt else {}),
            "merger": model.merger and model.merger.kind,
            "merger_size": model.merger and model.merger.size,
            "new_head": self.start.new_head,
            "seed": self._seed,
            "device": str(self._device),
            "precision": self.precision,
        }

    def get_scoring_options(self, model_directory: Path) -> ModelOptions:
        """In the float precision that was requested for training, or else on the fastest engine."""
        threads = self._model_options.threads
        return make_scoring_options(model_directory, self._device, self.precision, threads, self._allows_int8)

    def add_start_logits(self, groups: Sequence[Group]) -> list[Group]:
        """Make the model at step 0 the teacher of `groups`, for `start_weight`."""
        tasks = [
            ScoringTask(group.query_id, group.query, {x.id: x.text for x in group.passages})
            for group in groups
        ]
        scorer = Reranker.from_model(self.get_scoring_options(self.step_zero_directory))
        results = score_tasks(scorer, tasks, self.directory / "training.scores")
        labeled_groups = []
        for group, scores in zip(groups, results, strict=True):
            positive, *negatives = (replace(x, teacher=scores.logits[x.id]) for x in group.passages)
            labeled_groups.append(replace(group, positive=positive, negatives=tuple(negatives)))
        return labeled_groups

    def create_trainer(self, groups: Sequence[Group], context: DistributedContext | None = None) -> Trainer:
        # A new head starts at the log-odds of a positive. Otherwise `pointwise` would shift the encoder.
        odds = len(groups) / max(1, sum(len(group.negatives) for group in groups))
        bias = math.log(odds) if self.start.new_head else None
        step_count = compute_schedule(len(groups), self.options).step_count
        model_options = replace(self._model_options, precision=self.precision)
        trainer = Trainer(
            self.step_zero_model, model_options, self.options, step_count, self._seed, bias, context
        )
        trainer.allows_int8_validation = self._allows_int8
        trainer.uses_dropout = self._dropout
        # After a failed gradient check, it falls back to fp32 or to the CPU.
        self._device = trainer.module.device
        self.precision = trainer.module.precision
        return trainer

    def _check_options(self, options: TrainingOptions) -> None:
        architecture = self.step_zero_model.architecture
        max_count = architecture.num_layers - 1 if architecture else 0
        if (options.frozen_layers or 0) > max_count:
            raise ResiftError(
                f"frozen_layers={options.frozen_layers} is too many for {self.start.name}. "
                f"Use at most {max_count}."
            )
        if options.start_weight and (self.start.new_head or options.requires_teacher):
            raise ResiftError(
                f"start_weight={options.start_weight} requires a starting model with a trained head, and a "
                "loss without a teacher. Omit it."
            )
