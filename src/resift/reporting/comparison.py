"""The tables that describe a comparison."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, fields
from pathlib import PurePath

from resift.evaluation.comparison import PRECISION_REMEDY, Comparison, Difference
from resift.evaluation.measures import JUDGED_MEASURE
from resift.reporting.tables import Cell, Format, Table, escape_control_characters


def render_comparison(comparison: Comparison, format: Format = "text", *, per_query: bool = False) -> str:
    """The means and the tests, or else each query's values."""
    if per_query:
        return _make_per_query_table(comparison).render(format)
    if format == "csv":
        return _make_flat_table(comparison).render(format)
    return "\n\n".join(table.render(format) for table in make_summary_tables(comparison))


def make_summary_tables(comparison: Comparison) -> list[Table]:
    return [
        _make_means_table(comparison),
        *([_make_tests_table(comparison)] if comparison.differences else []),
    ]


def shorten_run_names(paths: Sequence[str]) -> dict[str, str]:
    """For each path, its shortest suffix of whole components that no other path ends with."""
    parts = {path: PurePath(path).parts for path in paths}

    def shorten_path(path: str) -> str:
        for length in range(1, len(parts[path]) + 1):
            suffix = parts[path][-length:]
            if sum(other[-length:] == suffix for other in parts.values()) == 1:
                return str(PurePath(*suffix))
        return path

    return {path: shorten_path(path) for path in paths}


def _make_means_table(comparison: Comparison) -> Table:
    columns = list(dict.fromkeys([*comparison.measures, JUDGED_MEASURE]))
    rows: list[list[Cell]] = [
        [name, *(evaluation.means | {JUDGED_MEASURE: evaluation.judged}).values()]
        for name, evaluation in comparison.evaluations.items()
    ]
    caption = (
        f"Judged queries: {len(comparison.queries):,}. "
        f"Binary measures count grade {comparison.relevance_level} and up."
    )
    if comparison.judged_only:
        caption += "\nJudged only: hits without a judgment were removed before measuring."
    if note := comparison.describe_seen_queries():
        caption += f"\n{note}"
    return Table(["Run", *columns], rows, caption)


def _make_tests_table(comparison: Comparison) -> Table:
    label_columns = ["Run", "Baseline", "Measure"] if comparison.all_pairs else ["Run", "Measure"]
    header = [*label_columns, "Change", "95% interval", "p (Holm)", "W/T/L", "Verdict"]
    rows: list[list[Cell]] = [
        [
            test.run,
            *([test.baseline] if comparison.all_pairs else []),
            test.measure,
            f"{test.mean:+.4f}",
            None if test.low is None else f"{test.low:+.4f} to {test.high:+.4f}",
            test.p_holm,
            f"{test.wins}/{test.ties}/{test.losses}",
            f"no verdict ({test.precision_gap})"
            if test.precision_gap
            else format_verdict(test.significant, test.mean, test.detectable, test.p_holm),
        ]
        for test in comparison.differences
    ]
    scope = (
        "of all pairs"
        if comparison.all_pairs
        else f"against {escape_control_characters(comparison.baseline)}"
    )
    caption = f"Paired tests {scope}. W/T/L: wins, ties, losses."
    if any(test.precision_gap for test in comparison.differences):
        caption += f"\nNo verdict: the precisions differ, which could explain the change. {PRECISION_REMEDY}"
    if any(
        not (test.significant or test.precision_gap) and test.detectable for test in comparison.differences
    ):
        caption += (
            "\nMinimum detectable effect: the smallest true change that one test detects with 80% power."
        )
    return Table(header, rows, caption, labels=len(label_columns))


def format_verdict(significant: bool, mean: float, detectable: float | None, p: float | None = None) -> str:
    if significant:
        return "better" if mean > 0 else "worse"
    details = [] if p is None else [f"p = {p:.2g}"]
    details += [f"minimum detectable effect {detectable:.3f}"] if detectable else []
    return "no significant difference" + (f" ({'; '.join(details)})" if details else "")


def _make_flat_table(comparison: Comparison) -> Table:
    """Everything in one table, with a row for each run, measure and baseline."""
    test_fields = defaultdict(list)
    for test in comparison.differences:
        test_fields[test.run, test.measure].append(astuple(test)[2:])
    columns = ["difference", *(field.name for field in fields(Difference)[3:])]
    rows: list[list[Cell]] = [
        [name, measure, mean, evaluation.judged, *cells]
        for name, evaluation in comparison.evaluations.items()
        for measure, mean in evaluation.means.items()
        for cells in test_fields[name, measure] or [(None,) * len(columns)]
    ]
    return Table(["run", "measure", "mean", "judged", *columns], rows)


def _make_per_query_table(comparison: Comparison) -> Table:
    runs = comparison.evaluations
    rows: list[list[Cell]] = [
        [query, measure, *(evaluation.per_query[measure][query] for evaluation in runs.values())]
        for query in comparison.queries
        for measure in comparison.measures
    ]
    return Table(["query", "measure", *runs], rows, labels=2)
