"""The history of a training run, and the results of `fine_tune` and `train`."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from resift.errors import ResiftError
from resift.evaluation.comparison import Comparison, run_paired_tests
from resift.evaluation.measures import Evaluation
from resift.reporting.comparison import render_comparison
from resift.reporting.tables import Format, escape_control_characters
from resift.sampling.summary import TrainingSet
from resift.training.export import StartModel
from resift.training.score_scale import ScoreShift
from resift.version import __version__

VERSION = 1
REJECTED_DIRECTORY = "rejected"
"""The subdirectory of the output for a best checkpoint that scores below the starting model."""
_USEFUL_GAIN = 0.02
_EVALUATION_KEYS = ("per_query", "judged", "missing", "unjudged")
"""The stored attributes of an `Evaluation`, in the order of its constructor."""


@dataclass(frozen=True)
class ValidationRecord:
    step: int
    evaluation: Evaluation | None
    """None if the model has collapsed: its scores are constant, or its weights are not finite."""

    @property
    def score(self) -> float:
        return next(iter(self.evaluation.means.values())) if self.evaluation else -math.inf


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    """One per completed step."""
    validations: list[ValidationRecord] = field(default_factory=list)
    step_seconds: float = 0.0

    @property
    def best(self) -> ValidationRecord | None:
        """The earliest validation with the highest score."""
        records = (record for record in self.validations if record.evaluation)
        return max(records, key=lambda record: record.score, default=None)

    @property
    def collapsed(self) -> bool:
        return bool(self.validations) and not self.validations[-1].evaluation

    def should_stop(self, patience: int) -> bool:
        """Whether the model has collapsed, or `patience` validations have followed the best one."""
        best = self.best
        return self.collapsed or bool(
            best and sum(record.step > best.step for record in self.validations) >= patience
        )

    def iterate_log_lines(self, after_step: int = 0) -> Iterator[str]:
        evaluations = {record.step: record.evaluation for record in self.validations}
        for step, loss in enumerate(self.losses[after_step:], after_step + 1):
            event: dict[str, Any] = {"step": step, "loss": loss if math.isfinite(loss) else None}
            if step in evaluations:
                event |= evaluation.means if (evaluation := evaluations[step]) else {"collapsed": True}
            yield json.dumps(event) + "\n"

    def to_dict(self) -> dict[str, Any]:
        """The stored form, in the metadata of a job's state."""
        checks = [
            {
                "step": record.step,
                "evaluation": record.evaluation
                and {key: getattr(record.evaluation, key) for key in _EVALUATION_KEYS},
            }
            for record in self.validations
        ]
        return {"losses": self.losses, "checks": checks, "step_seconds": self.step_seconds}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> History:
        validations = [
            ValidationRecord(
                check["step"],
                check["evaluation"] and Evaluation(*(check["evaluation"][key] for key in _EVALUATION_KEYS)),
            )
            for check in stored["checks"]
        ]
        return cls(stored["losses"], validations, stored["step_seconds"])


@dataclass(frozen=True)
class FineTuneResult:
    history: History
    settings: dict[str, Any]
    """The settings in effect, including any fallback of the device or the precision."""
    best_directory: Path | None
    """The model with the best validation score. None if every validation found a collapsed model."""

    def require_best(self) -> tuple[Path, Evaluation]:
        best = self.history.best
        if not (self.best_directory and best and best.evaluation):
            raise ResiftError(f"{_describe_collapse(self.history, self.settings)} Nothing was saved.")
        return self.best_directory, best.evaluation


@dataclass(frozen=True)
class TrainResult:
    output: Path
    data: str
    split: str | None
    training_set: TrainingSet
    start: StartModel
    settings: dict[str, Any]
    validation: str
    """Where the validation queries came from."""
    comparison: Comparison = field(repr=False)
    """Of `start`, `first stage` and `trained`, where present, with the first of them as the baseline."""
    history: History = field(repr=False)
    planned_steps: int
    seconds: float
    score_shift: ScoreShift | None
    """How the best checkpoint's logits were refitted. None if every checkpoint had collapsed."""

    @property
    def scores(self) -> dict[str, float]:
        return {name: means[self.settings["measure"]] for name, means in self.comparison.means.items()}

    @property
    def kept(self) -> Literal["trained", "start"]:
        """Which model the output holds."""
        return "trained" if self.scores.get("trained", -1) >= self.scores.get("start", 0) else "start"

    @property
    def required_queries(self) -> int | None:
        """If the change is not significant, how many validation queries would detect a gain of 0.02."""
        tests = self.comparison.differences
        if not tests or tests[0].significant or not tests[0].detectable:
            return None
        return math.ceil(len(self.comparison.queries) * (tests[0].detectable / _USEFUL_GAIN) ** 2)

    def to_dict(self) -> dict[str, Any]:
        """What `resift train --json` prints, and what training.json holds."""
        history = self.history
        return {
            "resift": __version__,
            "version": VERSION,
            "kept": self.kept,
            "collapsed": history.collapsed,
            "data": self.data,
            "split": self.split,
            "training_set": self.training_set.to_dict(),
            "start": self.start.to_dict(),
            "settings": self.settings,
            "validation": {"source": self.validation, **self.comparison.to_dict()},
            "required_queries": self.required_queries,
            "score_shift": self.score_shift and self.score_shift.to_dict(),
            "steps": len(history.losses),
            "planned_steps": self.planned_steps,
            "best_step": history.best.step if history.best else None,
            "seconds": {"steps": history.step_seconds, "all": self.seconds},
        }

    def render_outcome(self, format: Format = "text") -> list[str]:
        """Paragraphs with the validation scores and the choice of the output model."""
        history = self.history
        scores = self.scores
        notes = []
        if history.collapsed:
            notes.append(_describe_collapse(history, self.settings))
        elif len(history.losses) < self.planned_steps:
            notes.append(
                f"Stopped early at step {len(history.losses)} of {self.planned_steps}: "
                "the validation score stopped improving."
            )
        if self.kept == "start":
            notes.append("No checkpoint beat the starting model, so the output is the starting model.")
            if history.best:
                notes.append(f"The best checkpoint (step {history.best.step}) is in {REJECTED_DIRECTORY}/.")
        elif history.best:
            notes.append(f"The output is the checkpoint from step {history.best.step}.")
        if scores[self.kept] < scores.get("first stage", 0):
            notes.append("The output model scores below the first stage.")
        if self.kept == "trained" and (len(history.validations) > 1 or "start" in scores):
            notes.append(
                "These queries selected the checkpoint, so confirm any gain on unseen queries: "
                "`resift run` with each model, then `resift eval` on both runs."
            )
        if (required_count := self.required_queries or 0) > len(self.comparison.queries):
            notes.append(
                f"{len(self.comparison.queries):,} validation queries are too few to show a gain of "
                f"{_USEFUL_GAIN}. That requires about {int(float(f'{required_count:.2g}')):,}: "
                "raise --dev-queries, or judge more queries."
            )
        return [
            f"Validation ({self.validation}):",
            render_comparison(self.comparison, format),
            "\n".join(notes),
            *([str(self.score_shift)] if self.score_shift and self.kept == "trained" else []),
        ]

    def __str__(self) -> str:
        process_count = self.settings["processes"]
        suffix = f" on {process_count} processes" if process_count > 1 else ""
        heading = (
            f"{escape_control_characters(self.start.name)} on {escape_control_characters(self.data)}, "
            f"training set {self.training_set.summary.name}, {self.settings['loss']}\n"
            f"{len(self.history.losses):,} steps in {self.settings['precision']} took "
            f"{self.history.step_seconds:,.0f} s{suffix}"
        )
        return "\n\n".join([heading, *self.render_outcome()])


def compare_stages(stages: Mapping[str, Evaluation], relevance_level: int) -> Comparison:
    """Test the trained model against the starting model or, if that had no head, the first stage."""
    ordered = {name: stages[name] for name in ("start", "first stage", "trained") if name in stages}
    tested = {
        name: evaluation
        for name, evaluation in ordered.items()
        if name != "first stage" or "start" not in stages
    }
    return Comparison(ordered, run_paired_tests(tested), relevance_level)


def _describe_collapse(history: History, settings: Mapping[str, Any]) -> str:
    return (
        f"Training collapsed by step {len(history.losses)}: the model's scores are constant or not finite. "
        f"Use a learning_rate below {settings['learning_rate']:g}."
    )
