"""`resift eval`."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from resift.cli import flags
from resift.errors import ResiftError
lazy from resift.evaluation.measures import DEFAULT_MEASURES
lazy from resift.pipeline.evaluation import compare
lazy from resift.reporting.comparison import render_comparison, shorten_run_names
lazy from resift.reporting.plots import check_plot, plot_differences

EXAMPLES = [
    "resift eval qrels.txt out.trec",
    "resift eval nfcorpus bm25.trec out.trec -m nDCG@10 -m AP --format latex",
    "resift eval nfcorpus bm25.trec out.trec --report report.html",
]


def evaluate(
    qrels: Annotated[str, Argument(help="A file of judgments, or a collection.")],
    runs: Annotated[list[str], Argument(help="Run files. The first is the baseline.")],
    measures: flags.Measures = None,
    judged_only: Annotated[
        bool, Option("--judged-only", "-J", help="Remove the hits that have no judgment before measuring.")
    ] = False,
    all_pairs: Annotated[
        bool, Option("--all-pairs", help="Test every pair of runs, not only each against the first.")
    ] = False,
    per_query: Annotated[bool, Option("--per-query", "-q", help="Print each query's values.")] = False,
    format: Annotated[
        Literal["text", "markdown", "csv", "latex", "json"], Option(help="Output format.")
    ] = "text",
    as_json: flags.Json = False,
    plot: Annotated[Path | None, Option(help="Plot the per-query differences: .png, .svg or .pdf.")] = None,
    report: flags.Report = None,
    seed: Annotated[int, Option(min=0, help="Random seed of the bootstrap and the test.")] = 0,
    include_seen: flags.IncludeSeen = False,
    overwrite: flags.Overwrite = False,
    split: flags.Split = "test",
    relevance_level: flags.RelevanceLevel = None,
    columns: flags.Columns = None,
    label_map: flags.LabelMap = None,
    encoding: flags.Encoding = None,
) -> None:
    """Measure runs against judgments, and test each against the first."""
    if plot:
        if len(runs) < 2:
            raise ResiftError("--plot shows the differences between runs, but got one. Pass two or more.")
        check_plot(plot, overwrite=overwrite, inputs=[Path(name).expanduser() for name in (qrels, *runs)])
    comparison = compare(
        qrels,
        runs,
        measures or DEFAULT_MEASURES,
        relevance_level=relevance_level,
        split=split,
        judged_only=judged_only,
        all_pairs=all_pairs,
        seed=seed,
        include_seen=include_seen,
        columns=flags.parse_columns(columns),
        label_map=flags.parse_label_map(label_map),
        encoding=encoding,
        report=report,
        overwrite=overwrite,
    )
    shortened = comparison.rename_runs(shorten_run_names(runs))
    if as_json or format == "json":
        print(json.dumps(comparison.to_dict(per_query), indent=2))
    else:
        print(render_comparison(comparison if format == "csv" else shortened, format, per_query=per_query))
    if plot:
        plot_differences(shortened, plot, overwrite=overwrite)
