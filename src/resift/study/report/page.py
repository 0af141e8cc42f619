"""Writing a study's report: a self-contained HTML page, and its tables and figures as separate files."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from resift.data.collection import Collection
from resift.fileio import atomic_write
from resift.reporting.tables import Format, Table, format_cell
from resift.study.analysis import Analysis
from resift.study.report.figures import plot_differences, plot_lengths, plot_scores
from resift.study.report.settings import collect_settings
from resift.version import __version__

REPORT_NAME = "report.html"
_TABLE_SUFFIXES: dict[Format, str] = {"markdown": "md", "csv": "csv", "latex": "tex"}


def write_report(
    analysis: Analysis,
    tables: dict[str, Table],
    findings: Sequence[str],
    collection: Collection,
    directory: Path,
) -> None:
    for name, table in tables.items():
        for table_format, suffix in _TABLE_SUFFIXES.items():
            _write_text(directory / f"{name}.{suffix}", table.render(table_format))
    if analysis.arms:
        plot_differences(analysis, directory / "differences.png")
        plot_scores(analysis, directory / "curves.png")
    # The length distribution matters where the arms differ in how they cut negatives from documents.
    has_length_rules = len({x.training_data.negatives for x in analysis.plan.keys if x.training_data}) > 1
    lengths_caption = plot_lengths(collection, directory / "lengths.png") if has_length_rules else None
    shared_settings, arm_settings = collect_settings(analysis)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("resift.study.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    spec = analysis.spec
    page = environment.get_template("page.html.jinja").render(
        spec=spec,
        collection_name=collection.name,
        fold_count=len(analysis.plan.folds),
        depths=sorted({trial.depth for trial in analysis.plan.keys}),
        query_counts={
            test.name: analysis.count_test_queries(test.name) for test in spec.tests if analysis.arms
        },
        reference=analysis.reference,
        shared_settings=shared_settings,
        arm_settings=arm_settings,
        findings=findings,
        tables=tables,
        format_cell=format_cell,
        differences_image=analysis.arms and _encode_image(directory / "differences.png"),
        scores_image=analysis.arms and _encode_image(directory / "curves.png"),
        lengths_image=lengths_caption and _encode_image(directory / "lengths.png"),
        lengths_caption=lengths_caption,
        version=__version__,
    )
    _write_text(directory / REPORT_NAME, page)


def _write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")


def _encode_image(path: Path) -> str:
    return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
