"""Sending a job from the main process to the others, which then run the same training loop."""

import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

from resift.models.loading import load_model
from resift.models.options import ModelOptions
from resift.pipeline.scoring import ScoringTask
from resift.progress import log
from resift.sampling.groups import Group, Passage
from resift.training.distributed import DistributedContext
from resift.training.export import silence_transformers
from resift.training.job import STEP_ZERO_DIRECTORY, TrainingJob
from resift.training.loop import run_training_loop
from resift.training.options import TrainingOptions
from resift.training.trainer import Trainer
from resift.training.validation import ValidationSet
from resift.training.work_directory import STATE_FILE

_BROADCAST_CLASSES = (Group, Passage, ScoringTask, TrainingOptions, ValidationSet)


def broadcast_job(
    job: TrainingJob, trainer: Trainer, groups: Sequence[Group], validation_set: ValidationSet
) -> None:
    """Send the data, the model and any saved state once, so that no other process needs the user's files."""
    paths = [
        path for path in (*job.step_zero_directory.rglob("*"), job.directory / STATE_FILE) if path.is_file()
    ]
    file_names = [path.relative_to(job.directory).as_posix() for path in paths]
    settings = (
        trainer.options,
        job.settings["precision"],
        trainer.step_count,
        trainer.seed,
        trainer.new_head_bias,
        trainer.allows_int8_validation,
    )
    trainer.context.broadcast_object((file_names, settings, list(groups), validation_set), _BROADCAST_CLASSES)
    for path in paths:
        trainer.context.broadcast_file(path)


def run_replica(context: DistributedContext, model_options: ModelOptions) -> NoReturn:
    """Receive the job from the main process, run the same training loop, and exit when the job ends."""
    log.disabled = True
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # A launcher's SIGTERM then removes the directory.
    with silence_transformers(), TemporaryDirectory(prefix="resift-") as directory:
        file_names, settings, groups, validation_set = context.broadcast_object(classes=_BROADCAST_CLASSES)
        for file_name in file_names:
            context.broadcast_file(Path(directory, file_name))
        options, precision, step_count, seed, new_head_bias, allows_int8_validation = settings
        model = load_model(ModelOptions(str(Path(directory, STEP_ZERO_DIRECTORY))), options.window_limit)
        model_options = replace(model_options, precision=precision)
        trainer = Trainer(model, model_options, options, step_count, seed, new_head_bias, context)
        trainer.allows_int8_validation = allows_int8_validation
        run_training_loop(trainer, groups, validation_set, Path(directory))
    context.gather_objects(None)  # Wait until the main process has written the output, or has failed.
    sys.exit()
