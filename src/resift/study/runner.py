"""`resift.run_study`: running a spec's trials and writing the report."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from resift.cluster.executor import WorkerPool
from resift.data.options import ColumnNames, LabelMap
from resift.errors import ResiftError, require_extra
from resift.outputs import lock_output
from resift.progress import log
from resift.reporting.tables import Cell, Table, escape_control_characters
from resift.training.migration import LEGACY_MAX_WINDOWS

with require_extra("study", "A study"):
    import matplotlib  # noqa: F401  If it is missing, fail before the trials and not after them.

    from resift.study.analysis import Analysis
    from resift.study.datasets import DatasetCache
    from resift.study.estimate import TrialEstimator
    from resift.study.plan import Plan, make_plan
    from resift.study.report.findings import list_findings
    from resift.study.report.page import REPORT_NAME, write_report
    from resift.study.report.tables import build_tables
    from resift.study.spec import read_spec
    from resift.study.store import TrialResult, TrialStore
    from resift.study.trial import DeviceOptions, run_trial
    from resift.study.trial_inputs import TrialInputsBuilder


@dataclass(frozen=True)
class StudyResult:
    tables: dict[str, Table]
    """`scores`, `arms`, `baselines` and `pairs`; for a dry run, `trials`."""
    findings: list[str] = field(default_factory=list)
    """The first one answers the study's question."""
    failures: dict[str, str] = field(default_factory=dict)
    """The error message of each failed trial, by label. The next run retries these trials."""
    report: Path | None = None

    def to_dict(self) -> dict[str, Any]:
        """The output of `resift study --json`."""
        records = {
            name: [dict(zip(table.header, row, strict=True)) for row in table.rows]
            for name, table in self.tables.items()
        }
        return {"version": 1, **records, "findings": self.findings, "failures": self.failures}

    def __str__(self) -> str:
        parts = [self.tables[name].render() for name in ("trials", "scores", "arms") if name in self.tables]
        findings = list(map(escape_control_characters, self.findings))
        return "\n\n".join([*findings[:1], *parts, *findings[1:]])


def run_study(
    spec: str | Path | Mapping[str, Any],
    output: str | Path,
    *,
    data: str | Path | None = None,
    model: str | Path | None = None,
    columns: ColumnNames | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    device: str = "auto",
    threads: int | None = None,
    executor: Executor | None = None,
) -> StudyResult:
    """Run the trials that are not yet stored in the directory `output`, and write the report there.

    `spec` is a TOML file, a preset's name or a dict; `data`, `model`, `columns`, `label_map` and `encoding`
    override its keys. `overwrite` runs stored trials again. `dry_run` lists the trials with their estimated
    durations and writes nothing. Each worker of `executor` runs whole trials on its own `device` and
    `threads`, and needs no access to the data, the models or `output`.
    """
    study_spec = read_spec(spec, data, model, columns=columns, label_map=label_map, encoding=encoding)
    workers = WorkerPool(None if dry_run else executor)
    device_options = DeviceOptions(device, threads)
    workers.run_task(partial(device_options.check_precision, study_spec.precision))
    store = TrialStore(Path(output).expanduser(), overwrite)
    if store.legacy_defaults:
        log.warning(
            "This study was started with max_windows=%d as its default, and keeps it. "
            "To train on every window that scoring reads, add --overwrite.",
            LEGACY_MAX_WINDOWS,
        )
    datasets = DatasetCache(store.legacy_defaults)
    plan = make_plan(study_spec, datasets)
    estimator = TrialEstimator(device_options, datasets)
    _check_training_sets(plan, store, estimator)
    if dry_run:
        return StudyResult({"trials": _build_dry_run_table(plan, store, estimator)})

    report_path = store.directory / REPORT_NAME
    with lock_output(report_path), workers:
        keys_by_label = {plan.labels[trial]: key for trial, key in plan.keys.items()}
        store.write_manifest(study_spec.model_dump(exclude_unset=True), keys_by_label)
        failures = _run_pending_trials(plan, store, device_options, TrialInputsBuilder(datasets), workers)
        analysis = Analysis(plan, {trial: store[key] for trial, key in plan.keys.items() if key in store})
        result = StudyResult(build_tables(analysis), list_findings(analysis, failures), failures, report_path)
        collection = datasets.get_training_split(plan.folds[0].data)
        write_report(analysis, result.tables, result.findings, collection, store.directory)
    return result


def _check_training_sets(plan: Plan, store: TrialStore, estimator: TrialEstimator) -> None:
    """Raise before any training if the training set of a pending trial cannot be sampled."""
    for trial, key in plan.keys.items():
        try:
            if trial.training_data and key not in store:
                estimator.estimate_size(trial)
        except ResiftError as error:
            raise ResiftError(f"The trial {plan.labels[trial]}: {error}") from None


def _run_pending_trials(
    plan: Plan,
    store: TrialStore,
    device_options: DeviceOptions,
    builder: TrialInputsBuilder,
    workers: WorkerPool,
) -> dict[str, str]:
    """Return the error messages by trial label. An error in one trial does not stop the others."""
    pending = {key: trial for trial, key in plan.keys.items() if key not in store}
    if stored_count := len(set(plan.keys.values())) - len(pending):
        log.info("%d trials are done already, and %d are left.", stored_count, len(pending))
    labels = {key: escape_control_characters(plan.labels[trial]) for key, trial in pending.items()}
    work_directory = store.directory / "unfinished"
    failures = {}

    def record_failure(key: str, error: Exception) -> None:
        failures[key] = str(error) if isinstance(error, ResiftError) else repr(error)
        is_unexpected = not isinstance(error, ResiftError | OSError)
        log.warning("The trial %s failed: %s", labels[key], failures[key], exc_info=is_unexpected)

    def iterate_tasks() -> Iterator[tuple[str, Callable[[], TrialResult]]]:
        for number, (key, trial) in enumerate(pending.items(), 1):
            log.info("Trial %d of %d: %s.", number, len(pending), labels[key])
            try:
                yield (
                    key,
                    partial(
                        run_trial, trial, work_directory / key, device_options, builder.build_inputs(trial)
                    ),
                )
            except Exception as error:
                record_failure(key, error)

    with workers.run_tasks(iterate_tasks()) as completed:
        for key, get_result in completed:
            try:
                store[key] = get_result()
            except Exception as error:
                record_failure(key, error)
            else:
                shutil.rmtree(work_directory / key, ignore_errors=True)
    if not failures:
        shutil.rmtree(work_directory, ignore_errors=True)
    return {plan.labels[trial]: failures[key] for key, trial in pending.items() if key in failures}


def _build_dry_run_table(plan: Plan, store: TrialStore, estimator: TrialEstimator) -> Table:
    seconds = {key: estimator.estimate_seconds(trial) for trial, key in plan.keys.items() if key not in store}
    rows: list[list[Cell]] = [
        [plan.labels[trial], *(("to run", round(seconds[key])) if key in seconds else ("done", None))]
        for trial, key in plan.keys.items()
    ]
    duration = timedelta(seconds=round(sum(seconds.values())))
    caption = f"{len(seconds)} trials to run, in about {duration} on this machine without early stopping."
    return Table(["Trial", "State", "Seconds"], rows, caption, labels=2)
