"""Expanding a spec into trials, and the keys under which their results are stored."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal

from resift.errors import ResiftError
from resift.evaluation.measures import parse_measures
from resift.hashing import stable_hash
from resift.models.hub import open_checkpoint
from resift.models.loading import resolve_max_length
from resift.models.options import MAX_WINDOWS, ModelOptions
from resift.models.prompts import find_prompt
from resift.progress import log
from resift.sampling.options import SamplingOptions, split_options
from resift.study.datasets import DatasetCache, Fold
from resift.study.spec import ARM_DISPLAY_KEYS, Arm, DataSpec, Prices, Spec
from resift.training.migration import LEGACY_MAX_WINDOWS
from resift.training.options import TrainingOptions, adapt_sampling_to_loss, get_requested_long_mode

METHOD_VERSION = 1
"""Part of every trial key. Increase it when a new default, sampler or trainer changes a trial's result."""

_DEFAULT_FOLD_COUNT = 5


@dataclass(frozen=True)
class Trial:
    """One arm, seed and fold, or a baseline. It holds everything that its result depends on."""

    kind: Literal["trained", "untrained", "first stage"]
    fold: Fold
    measures: tuple[str, ...]
    depth: int
    training_data: DataSpec | None = None
    sampling_options: SamplingOptions = field(default_factory=SamplingOptions)
    training_options: TrainingOptions = field(default_factory=TrainingOptions)
    model_options: ModelOptions = field(default_factory=ModelOptions)

    def to_untrained(self) -> Trial:
        """The baseline with the same model options and merger, but no training."""
        options = self.training_options
        return replace(
            self.to_first_stage(),
            kind="untrained",
            training_options=TrainingOptions(merger=options.merger, merger_size=options.merger_size),
            model_options=self.model_options,
        )

    def to_first_stage(self) -> Trial:
        return Trial("first stage", self.fold, self.measures, self.depth)


@dataclass(frozen=True)
class Plan:
    spec: Spec
    folds: list[Fold]
    trials: dict[str, list[list[Trial]]]
    """Indexed by arm name, seed index and fold index."""
    labels: dict[Trial, str]
    """The display name of every trial, including baselines, in execution order."""
    keys: dict[Trial, str]
    """The same trials, with the hash under which each result is stored."""
    seen_query_counts: dict[str, int]
    """For each test set, the number of queries excluded because a starting model has seen them."""


def make_plan(spec: Spec, datasets: DatasetCache) -> Plan:
    """Load all data and validate every arm, so that errors are raised before any training."""
    if not spec.data:
        raise ResiftError("The study has no data. Pass --data, or set data in the spec.")
    parse_measures(spec.measures)
    folds = _make_folds(spec, datasets)
    default_max_windows = LEGACY_MAX_WINDOWS if datasets.legacy_defaults else MAX_WINDOWS
    trials = {}
    for arm in spec.arms:
        try:
            trials[arm.name] = [
                [_make_trial(spec, arm, fold, seed, default_max_windows) for fold in folds]
                for seed in spec.seeds
            ]
        except ResiftError as error:
            raise ResiftError(f"The arm {arm.name!r}: {error}") from None
    labels = _label_trials(spec, folds, trials)
    seen_query_counts = {
        test.name: len(
            set().union(*(datasets.get_fold_datasets(fold).get_seen_query_ids(test.name) for fold in folds))
        )
        for test in spec.tests
    }
    get_fingerprint = cache(_read_fingerprint)
    keys = {trial: _compute_trial_key(trial, datasets, get_fingerprint) for trial in labels}
    return Plan(spec, folds, trials, labels, keys, seen_query_counts)


def _make_folds(spec: Spec, datasets: DatasetCache) -> list[Fold]:
    data = DataSpec(**spec.get_data_overrides())
    fold_count = spec.folds
    can_use_folds = any(test.can_use_folds for test in spec.tests)
    if fold_count and not can_use_folds:
        raise ResiftError(
            f"folds={fold_count} is not used by any test. Remove it, or add a test without data and split."
        )
    if not fold_count and can_use_folds and len(datasets.get_training_split(data).splits) == 1:
        fold_count = _DEFAULT_FOLD_COUNT
        log.info("The data has no test split, so its queries are divided into %d folds.", fold_count)
    arm_options = [_merge_arm_options(spec, arm) for arm in spec.arms]
    start_models = tuple(dict.fromkeys((options.model, options.revision) for options in arm_options))
    return [
        Fold(data, tuple(spec.tests), spec.dev, spec.dev_queries, fold_count, fold_index, start_models)
        for fold_index in range(fold_count or 1)
    ]


def _merge_arm_options(spec: Spec, arm: Arm) -> Any:
    """The spec's `ArmOptions`, overridden by the keys that `arm` sets."""
    return spec.options.model_copy(update=arm.model_dump(exclude_unset=True, exclude=ARM_DISPLAY_KEYS))


def _make_trial(spec: Spec, arm: Arm, fold: Fold, seed: int, default_max_windows: int) -> Trial:
    options = _merge_arm_options(spec, arm)
    data_overrides = options.get_data_overrides()
    training_data = (DataSpec() if "data" in data_overrides else fold.data).model_copy(update=data_overrides)
    keywords = options.model_dump(exclude={*DataSpec.model_fields, "depth", "trained"})
    keywords |= {"seed": seed, "measure": spec.measures[0], "precision": spec.precision}
    sampling, training, model = split_options(keywords, SamplingOptions, TrainingOptions, ModelOptions)
    training = replace(training, max_windows=training.max_windows or default_max_windows)
    sampling = adapt_sampling_to_loss(sampling, training)
    get_requested_long_mode(model.long, training)  # Raises if `long` and `merger` conflict.
    if spec.prices and spec.prices.budget:
        sampling = replace(
            sampling, num_queries=_count_budget_queries(sampling, spec.prices, spec.prices.budget)
        )
    trial = Trial(
        "trained", fold, tuple(spec.measures), options.depth, training_data, sampling, training, model
    )
    return trial if options.trained else trial.to_untrained()


def _count_budget_queries(options: SamplingOptions, prices: Prices, budget: float) -> int:
    """The number of queries that `budget` covers. Only judged negatives cost a judgment."""
    judged_negative_count = options.num_negatives if options.negatives_from == "judged" else 0
    judgment_count = (options.num_positives or 1) * (1 + judged_negative_count)
    if not (query_count := int(budget // (prices.query + judgment_count * prices.judgment))):
        raise ResiftError(
            f"budget={budget:g} is less than the price of one query with {judgment_count} judgments."
        )
    return query_count


def _label_trials(spec: Spec, folds: list[Fold], trials: dict[str, list[list[Trial]]]) -> dict[Trial, str]:
    """Baselines come first. The rest is ordered by seed, so that an interrupted study has complete seeds."""
    suffixes = {fold: f", fold {fold.index + 1}" if fold.count else "" for fold in folds}
    labels: dict[Trial, str] = {}
    for fold, suffix in suffixes.items():
        labels[trials[spec.arms[0].name][0][fold.index].to_first_stage()] = f"first stage{suffix}"
        for name, trials_by_seed in trials.items():
            labels.setdefault(trials_by_seed[0][fold.index].to_untrained(), f"{name}, untrained{suffix}")
    for seed_index, seed in enumerate(spec.seeds):
        for name, trials_by_seed in trials.items():
            for trial in trials_by_seed[seed_index]:
                labels.setdefault(trial, f"{name}, seed {seed}{suffixes[trial.fold]}")
    return labels


def _compute_trial_key(trial: Trial, datasets: DatasetCache, get_fingerprint: Callable[..., str]) -> str:
    """Stored studies depend on every hashed value, including False and None for the parts that are absent."""
    model = trial.model_options
    teacher = trial.sampling_options.teacher
    return stable_hash(
        METHOD_VERSION,
        trial.kind,
        trial.measures,
        trial.depth,
        _get_non_default_options(trial),
        (
            datasets.get_fold_datasets(trial.fold).digest,
            trial.training_data and datasets.get_training_digest(trial.training_data),
        ),
        trial.kind != "first stage"
        and get_fingerprint(model.model, model.revision, model.max_length, model.prompt),
        teacher and get_fingerprint(teacher, None, model.max_length, None),
    )


def serialize_model_options(options: ModelOptions) -> dict[str, Any]:
    """The model options in a trial's key. The model itself is identified by its fingerprint."""
    return {
        "device": options.device,
        "precision": options.precision,
        "max_length": options.max_length,
        "long": options.long,
        "threads": options.threads,
        "label": options.label,
        "engine": options.engine,
        "instruction": options.instruction,
        "prompt": options.prompt,
    }


def _get_non_default_options(trial: Trial) -> list[dict[str, Any]]:
    """The options that differ from the defaults of release 0.1.0, so that a new option changes no key."""
    # Only training reads `max_windows`. The teacher is identified by its fingerprint.
    max_windows = trial.training_options.max_windows if trial.training_data else LEGACY_MAX_WINDOWS
    sections = (
        (replace(trial.sampling_options, teacher=None).to_dict(), SamplingOptions().to_dict()),
        (
            replace(trial.training_options, max_windows=max_windows).to_dict(),
            TrainingOptions(max_windows=LEGACY_MAX_WINDOWS).to_dict(),
        ),
        (serialize_model_options(trial.model_options), serialize_model_options(ModelOptions())),
    )
    return [
        {name: value for name, value in options.items() if value != defaults[name]}
        for options, defaults in sections
    ]


def _read_fingerprint(
    model: str, revision: str | None, max_length: int | None, prompt_name: str | None
) -> str:
    """With the name of the model's prompt, if it has one, which `Checkpoint.fingerprint` does not cover."""
    checkpoint = open_checkpoint(model, revision)
    resolve_max_length(checkpoint, max_length)  # Raises if `max_length` exceeds the model's limit.
    with suppress(ResiftError):  # A trial that has to run raises it again. A stored one stays readable.
        if prompt := find_prompt(checkpoint, prompt_name):
            return f"{checkpoint.fingerprint} {prompt.name}"
    return checkpoint.fingerprint
