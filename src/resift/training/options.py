"""The training options, which the Python API, the command line and study specs share."""
# ruff: noqa: RUF009  `define_option` returns a dataclass field.

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from resift.errors import ResiftError
from resift.models.options import MAX_WINDOWS, LongMode, MergerKind, check_choice, check_counts
from resift.sampling.options import SamplingOptions, check_number, define_option

LossName = Literal["infonce", "pointwise", "bertlets", "pairwise", "margin-mse", "infonce-margin-mse"]

DEFAULT_BATCH_SIZE = 8
_MAX_VALIDATION_INTERVAL = 2000


@dataclass(frozen=True)
class TrainingOptions:
    """How a model is optimized and validated."""

    loss: LossName = define_option("infonce", "Loss function. Those with margin-mse require teacher scores.")
    epochs: int | None = define_option(
        None, "Number of passes over the training set. Default: 2, or more with a new head on a small one."
    )
    learning_rate: float | None = define_option(
        None, "Peak learning rate. Default: 2e-5, or 5e-5 with a new head; more on a small training set."
    )
    frozen_layers: int | None = define_option(
        None,
        "Number of lower layers to leave unchanged, with the embeddings. "
        "Default: 0, or two thirds of a re-ranker's on a small training set.",
    )
    start_weight: float | None = define_option(
        None,
        "Weight of a margin-mse term that keeps the scores near the starting model's. "
        "Default: 0, or 0.02 on a small training set.",
    )
    batch_size: int | None = define_option(
        None, "Groups per optimizer step. Default: 8, or fewer with a new head on a small training set."
    )
    batch_tokens: int | None = define_option(None, "Maximum tokens per micro-batch. Lower it to save memory.")
    warmup: float = define_option(0.1, "Fraction of the steps over which the learning rate rises.")
    weight_decay: float = define_option(0.01, "AdamW weight decay, applied to the weight matrices.")
    margin: float = define_option(0.2, "Margin of the bertlets loss.")
    max_windows: int | None = define_option(None, "Maximum windows per passage. Default: 64, as in scoring.")
    merger: MergerKind | None = define_option(
        None, "Layer that merges a passage's windows. Implies --long learned. Default: attention."
    )
    merger_size: int | None = define_option(None, "Hidden size of the merger's attention. Default: 192.")
    measure: str = define_option("nDCG@10", "Measure that selects the best checkpoint.")
    dev_queries: int | None = define_option(
        None, "Number of validation queries. Default: 50 to 200, depending on the training set."
    )
    dev_depth: int = define_option(20, "Candidates to re-rank per validation query.")
    validate_every: int | None = define_option(
        None, "Steps between validations. Default: one epoch, but at most 2,000."
    )
    patience: int = define_option(3, "Stop after this many validations without improvement.")

    def __post_init__(self) -> None:
        check_counts(self, "epochs", "batch_size", "batch_tokens", "max_windows", "merger_size")
        check_counts(self, "dev_queries", "validate_every", "patience")
        check_counts(self, "dev_depth", minimum=2)
        check_counts(self, "frozen_layers", minimum=0)
        check_number("start_weight", self.start_weight or 0, 0, 100)
        check_choice("loss", self.loss, LossName)
        check_choice("merger", self.merger or "attention", MergerKind)
        if self.learning_rate is not None:
            check_number("learning_rate", self.learning_rate, 1e-12, 10)
        check_number("warmup", self.warmup, 0, 1)
        check_number("weight_decay", self.weight_decay, 0, 1)
        check_number("margin", self.margin, 0, 0.999)
        check_number("max_windows", self.window_limit, 1, MAX_WINDOWS)

    @property
    def requires_teacher(self) -> bool:
        return self.loss in ("margin-mse", "infonce-margin-mse")

    @property
    def window_limit(self) -> int:
        """`max_windows`, or else the limit of scoring."""
        return self.max_windows or MAX_WINDOWS

    @property
    def epoch_count(self) -> int:
        return self.epochs or 2

    @property
    def groups_per_step(self) -> int:
        return self.batch_size or DEFAULT_BATCH_SIZE

    def to_dict(self) -> dict[str, Any]:
        """The stored form. Its keys are part of job records and trial names."""
        return {
            "loss": self.loss,
            "epochs": self.epoch_count,
            "learning_rate": self.learning_rate,
            "frozen_layers": self.frozen_layers,
            "start_weight": self.start_weight,
            "batch_size": self.groups_per_step,
            "batch_tokens": self.batch_tokens,
            "warmup": self.warmup,
            "weight_decay": self.weight_decay,
            "margin": self.margin,
            "max_windows": self.window_limit,
            "merger": self.merger,
            "merger_size": self.merger_size,
            "measure": self.measure,
            "dev_queries": self.dev_queries,
            "dev_depth": self.dev_depth,
            "validate_every": self.validate_every,
            "patience": self.patience,
        }


class Schedule(NamedTuple):
    step_count: int
    validation_steps: list[int]


def compute_schedule(group_count: int, options: TrainingOptions) -> Schedule:
    epoch_steps = math.ceil(group_count / options.groups_per_step)
    step_count = epoch_steps * options.epoch_count
    validations_per_epoch = math.ceil(epoch_steps / _MAX_VALIDATION_INTERVAL)
    interval = options.validate_every or math.ceil(epoch_steps / validations_per_epoch)
    # By default, no validation comes within half an interval of the final one.
    stop = step_count if options.validate_every else step_count - interval // 2
    return Schedule(step_count, [*range(interval, stop, interval), step_count])


def adapt_sampling_to_loss(sampling_options: SamplingOptions, options: TrainingOptions) -> SamplingOptions:
    """margin-mse fits the teacher's scores and not the labels, so by default it drops no hard negative."""
    if not options.requires_teacher:
        return sampling_options
    if not sampling_options.teacher:
        raise ResiftError(f"loss={options.loss!r} requires teacher scores. Name a model with --teacher.")
    margin = sampling_options.teacher_margin
    return replace(sampling_options, teacher_margin=-1000.0 if margin is None else margin)  # No filtering.


def get_requested_long_mode(long: LongMode | None, options: TrainingOptions) -> LongMode | None:
    """A merger option implies `learned`."""
    if not options.merger and not options.merger_size:
        return long
    if long not in (None, "learned"):
        raise ResiftError(
            f"merger and merger_size have no effect with long={long!r}. Use --long learned, or omit --long."
        )
    return "learned"
