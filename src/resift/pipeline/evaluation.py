"""`resift.compare`: measure several runs, test their differences, and report them."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from resift.data.collection import Collection
from resift.data.options import ColumnNames, LabelMap
from resift.data.tables.sources import split_sheet_path
from resift.data.trec import RunSource, read_run
from resift.errors import ResiftError
from resift.evaluation.comparison import Comparison, discount_precision, run_paired_tests
from resift.evaluation.measures import (
    DEFAULT_MEASURES,
    Evaluation,
    Judgments,
    load_judgments,
    measure_run,
    parse_measures,
)
from resift.evaluation.run_record import RunRecord, exclude_seen_queries, find_record, list_seen_queries
from resift.progress import log
from resift.reporting.comparison import shorten_run_names
from resift.reporting.html_report import Report, claim_report, write_report
from resift.reporting.latency_chart import LatencyChart, LatencyPoint


def compare(
    qrels: Judgments,
    runs: Mapping[str, RunSource] | Sequence[RunSource],
    measures: str | Sequence[str] = DEFAULT_MEASURES,
    *,
    relevance_level: int | None = None,
    split: str | None = None,
    judged_only: bool = False,
    all_pairs: bool = False,
    seed: int = 0,
    include_seen: bool = False,
    columns: ColumnNames | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
    report: str | Path | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Measure runs, named or listed, and test each against the first, or `all_pairs` of them.

    Holm's correction covers every test that is made: each pair on each measure. A query that any run's model
    was trained on is excluded for all runs, unless `include_seen`. `report` is an HTML file to write, which
    needs `overwrite` if it is a file that resift did not write. It has the texts if `qrels` is a collection.
    `split` is for a collection, and the other options are those of `evaluate`.
    """
    sources = _name_runs(runs)
    judgments = load_judgments(
        qrels, relevance_level, split, columns=columns, label_map=label_map, encoding=encoding
    )
    inputs = _list_input_paths([qrels, judgments.collection, *sources.values()])
    qrels, relevance_level, collection = judgments
    parsed_measures = parse_measures(measures, relevance_level, judged_only)
    if not any(grade >= relevance_level for grades in qrels.values() for grade in grades.values()):
        log.warning("No judgment has the grade %d or more, so every binary measure is 0.", relevance_level)
    records = {name: find_record(source) for name, source in sources.items()}
    measured_qrels = qrels if include_seen else exclude_seen_queries(qrels, records.values())
    report_path = Path(report).expanduser() if report else None
    with claim_report(report_path, overwrite=overwrite, inputs=inputs) if report_path else nullcontext():
        short_names = {} if isinstance(runs, Mapping) else shorten_run_names(list(sources))
        evaluations = {}
        reported_runs = {}
        for name, source in sources.items():
            run = read_run(source, columns=columns, encoding=encoding, name=f"run {name!r}")
            evaluations[name] = measure_run(
                measured_qrels, run, parsed_measures, judged_ids=qrels, name=f"run {name!r}"
            )
            _warn_about_coverage(name, evaluations[name])
            if report_path:
                reported_runs[short_names.get(name, name)] = run
            del run  # Without a report, one run at a time is in memory.
        differences = [
            discount_precision(test, records[test.baseline], records[test.run])
            for test in (run_paired_tests(evaluations, None, seed, all_pairs) if len(sources) > 1 else [])
        ]
        seen_queries = list_seen_queries(qrels, records.values())
        comparison = Comparison(
            evaluations, differences, relevance_level, seen_queries, include_seen, judged_only, all_pairs
        )
        if report_path:
            shortened = comparison.rename_runs(short_names)
            title = collection.title if collection else "Comparison of runs"
            latency = _make_latency_chart(shortened, list(records.values()))
            write_report(
                report_path, Report(title, shortened, reported_runs, qrels, collection, latency=latency)
            )
    return comparison


def _name_runs(
    runs: Mapping[str, RunSource] | Sequence[RunSource],
) -> Mapping[str, RunSource]:
    if isinstance(runs, str) or not isinstance(runs, Mapping | Sequence) or not runs:
        raise ResiftError(
            f"runs must be {{name: run}} or a list of files, with the baseline first, got {runs!r:.80}."
        )
    if isinstance(runs, Mapping):
        return runs
    named_runs = {
        str(run) if isinstance(run, str | Path) else f"run {number}": run
        for number, run in enumerate(runs, 1)
    }
    if len(named_runs) < len(runs):
        raise ResiftError(f"A run is given twice in: {', '.join(map(str, runs))}. Give each once.")
    return named_runs


def _list_input_paths(sources: list[object]) -> list[Path | None]:
    paths: list[Path | None] = []
    for source in sources:
        if isinstance(source, Collection):
            paths += source.input_paths
        elif isinstance(source, str | Path):
            paths.append(split_sheet_path(Path(source).expanduser())[0])
    return paths


def _warn_about_coverage(name: str, evaluation: Evaluation) -> None:
    for queries, description in (
        (evaluation.missing, "judged queries missing from the run, counted as 0"),
        (evaluation.unjudged, "unjudged queries, excluded"),
    ):
        if queries:
            log.warning("%s: %s: %d (such as %r).", name, description, len(queries), queries[0])
    if not evaluation.judged:
        log.warning("%s: no hit in any top 10 is judged. Check that the passage ids match.", name)


def _make_latency_chart(comparison: Comparison, records: list[RunRecord | None]) -> LatencyChart | None:
    """A point for each run whose record has its scoring time. None with fewer than two."""
    measure = comparison.measures[0]
    points = [
        LatencyPoint(name, "", record.milliseconds_per_query, means[measure])
        for (name, means), record in zip(comparison.means.items(), records, strict=True)
        if record and record.milliseconds_per_query is not None
    ]
    if len(points) < 2:
        return None
    return LatencyChart(points, "Mean scoring time per query, as recorded with each run (ms)", measure)
