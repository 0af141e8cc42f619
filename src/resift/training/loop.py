"""The training loop: steps, validations, early stopping, checkpoints and resumption."""

import json
import math
import shutil
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from statistics import fmean

import numpy as np
from safetensors import safe_open
from safetensors.torch import save_file

from resift.evaluation.measures import Evaluation
from resift.fileio import atomic_write
from resift.progress import log
from resift.sampling.groups import Group
from resift.training.module_scorer import ModuleScorer
from resift.training.options import compute_schedule
from resift.training.results import History, ValidationRecord
from resift.training.trainer import Trainer
from resift.training.validation import ValidationSet
from resift.training.work_directory import STATE_FILE

LOG_FILE = "log.jsonl"
SAVE_INTERVAL_SECONDS = 60


def run_training_loop(
    trainer: Trainer, groups: Sequence[Group], validation_set: ValidationSet, directory: Path
) -> History:
    """Train from the state in `directory`, if any, and save the best weights at `get_best_directory`.

    Every process runs this loop, and only the main one saves. A step's batch, learning rate and dropout
    depend only on the seed and the step's index, so resumption is exact.
    """
    validation_steps = compute_schedule(len(groups), trainer.options).validation_steps
    scorer = ModuleScorer(trainer.module, trainer.thread_count, trainer.allows_int8_validation)
    history = _load_state(trainer, directory)
    first_step = len(history.losses)
    _remove_stale_checkpoints(directory, history)
    (directory / LOG_FILE).write_text("".join(history.iterate_log_lines()))
    save_deadline = time.monotonic() + SAVE_INTERVAL_SECONDS
    batches = enumerate(_iterate_batches(trainer, groups, first_step), first_step + 1)
    for step, batch in trainer.context.track_progress(batches, "Training", trainer.step_count - first_step):
        if history.should_stop(trainer.options.patience):
            break
        start_time = time.perf_counter()
        history.losses.append(trainer.train_step(step - 1, batch))
        history.step_seconds += time.perf_counter() - start_time
        if is_validated := step in validation_steps or not math.isfinite(history.losses[-1]):
            history.validations.append(
                ValidationRecord(step, _run_validation(trainer, scorer, validation_set))
            )
        if trainer.context.is_main:
            _log_step(trainer, history, directory)
            if is_validated or time.monotonic() > save_deadline:
                start_time = time.monotonic()
                save_state(trainer, history, directory)
                # Saving takes at most about a twentieth of the time.
                interval = max(SAVE_INTERVAL_SECONDS, 20 * (time.monotonic() - start_time))
                save_deadline = time.monotonic() + interval
    return history


def get_best_directory(directory: Path, history: History) -> Path | None:
    return directory / f"step-{history.best.step}" if history.best else None


def _iterate_batches(trainer: Trainer, groups: Sequence[Group], first_step: int) -> Iterator[list[Group]]:
    batch_size = trainer.options.groups_per_step
    offsets = range(0, len(groups), batch_size)
    for epoch in range(first_step // len(offsets), trainer.options.epoch_count):
        order = np.random.default_rng([trainer.seed, epoch]).permutation(len(groups))
        for offset in offsets[max(0, first_step - epoch * len(offsets)) :]:
            yield [groups[index] for index in order[offset : offset + batch_size]]


def _run_validation(
    trainer: Trainer, scorer: ModuleScorer, validation_set: ValidationSet
) -> Evaluation | None:
    """Each process scores its shard of the queries, and all of them return the same evaluation.

    That is None if a weight is not finite, or if the model has collapsed.
    """
    context = trainer.context
    if not all(
        context.gather_objects(all(weight.isfinite().all() for weight in trainer.module.parameters()))
    ):
        return None
    tasks = context.get_shard(validation_set.tasks)
    shards = context.gather_objects(
        dict(context.track_progress(scorer.score_tasks(tasks), "Validating", len(tasks)))
    )
    logits = {query_id: scores for shard in shards for query_id, scores in shard.items()}
    return validation_set.evaluate_logits(logits, trainer.options.measure)


def _log_step(trainer: Trainer, history: History, directory: Path) -> None:
    """Append to the log file. A job of over a minute also logs its progress ten times."""
    step = len(history.losses)
    with (directory / LOG_FILE).open("a") as file:
        file.writelines(history.iterate_log_lines(step - 1))
    interval = math.ceil(trainer.step_count / 10)
    seconds_per_step = history.step_seconds / step
    if step % interval == 0 and seconds_per_step * trainer.step_count > 60:
        remaining = timedelta(seconds=round(seconds_per_step * (trainer.step_count - step)))
        loss = fmean(history.losses[-interval:])
        log.info("Step %d of %d: loss %.4f, %s remaining.", step, trainer.step_count, loss, remaining)
    if history.validations and (record := history.validations[-1]).step == step and record.evaluation:
        log.info("Step %d: validation %s %.4f.", step, trainer.options.measure, record.score)


def save_state(trainer: Trainer, history: History, directory: Path) -> None:
    """A new best model is saved first, so the stored history never refers to a missing checkpoint."""
    best_directory = get_best_directory(directory, history)
    if best_directory and history.best and history.best.step == len(history.losses):
        trainer.module.save_model(best_directory)
    with atomic_write(directory / STATE_FILE) as temporary_path:
        save_file(trainer.state_dict(), temporary_path, {"history": json.dumps(history.to_dict())})
    _remove_stale_checkpoints(directory, history)


def _load_state(trainer: Trainer, directory: Path) -> History:
    if not (directory / STATE_FILE).exists():
        return History()
    with safe_open(directory / STATE_FILE, framework="pt") as state:
        trainer.load_state_dict({key: state.get_tensor(key) for key in state.keys()})  # noqa: SIM118
        history = History.from_dict(json.loads(state.metadata()["history"]))
    log.info("Resuming after step %d of %d.", len(history.losses), trainer.step_count)
    return history


def _remove_stale_checkpoints(directory: Path, history: History) -> None:
    for checkpoint_directory in set(directory.glob("step-*")) - {get_best_directory(directory, history)}:
        shutil.rmtree(checkpoint_directory)
