"""One self-contained HTML page that shows which queries changed between runs, and how."""

import base64
import hashlib
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from resift.data.collection import Collection
from resift.data.trec import Qrels, Run
from resift.errors import ResiftError
from resift.evaluation.comparison import Comparison, Difference
from resift.fileio import atomic_write
from resift.outputs import OutputKind, claim_output
from resift.reporting.comparison import make_summary_tables
from resift.reporting.latency_chart import LatencyChart, render_latency_chart
from resift.reporting.markup import escape_html, render_html_table
from resift.reporting.report_data import Spans, render_report_data
from resift.reporting.tables import Table
from resift.version import __version__

_SIGNATURE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="resift report">
"""


@dataclass(frozen=True)
class Report:
    title: str
    comparison: Comparison
    """The verdict and the order of the queries follow its first measure."""
    runs: Mapping[str, Run]
    """The baseline and then each run to inspect, named as in `comparison`. The last is shown first."""
    qrels: Qrels
    collection: Collection | None = None
    """The source of the texts. Without it, the page shows ids."""
    spans: Spans = field(default_factory=dict)
    latency: LatencyChart | None = None
    summary: str = ""
    """A paragraph under the verdict."""
    details: Mapping[str, str] = field(default_factory=dict)
    """Settings to list, by name."""
    tables: Mapping[str, Table] = field(default_factory=dict)
    """Further tables, by heading."""


def _has_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE.encode()


_REPORT = OutputKind("report", _has_signature)


def claim_report(
    path: Path, *, overwrite: bool = False, inputs: Iterable[Path | None] = ()
) -> AbstractContextManager[None]:
    """`claim_output` for a report. Call `write_report` inside it."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise ResiftError(f"report={path} must end in .html, so that a browser opens it.")
    return claim_output(path, _REPORT, overwrite=overwrite, inputs=inputs)


def write_report(path: Path, report: Report) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(_render_page(report).encode())


def _render_page(report: Report) -> str:
    comparison = report.comparison
    style, script, queries_section = (
        files("resift.reporting").joinpath("report_assets", name).read_text(encoding="utf-8")
        for name in ("style.css", "script.js", "queries.html")
    )
    index, blocks = render_report_data(comparison, report.runs, report.qrels, report.collection, report.spans)
    policy = f"default-src 'none'; style-src {_hash_source(style)}; script-src {_hash_source(script)}"
    sections = [
        f"<h1>{escape_html(report.title)}</h1>",
        _render_verdicts(comparison, list(report.runs)[-1]),
        f'<p id="summary">{" ".join(map(escape_html, report.summary.splitlines()))}</p>',
        "<h2>Measures</h2>",
        *map(render_html_table, make_summary_tables(comparison)),
    ]
    if report.latency and report.latency.points:
        sections += ["<h2>Quality against latency</h2>", render_latency_chart(report.latency)]
    for heading, table in report.tables.items():
        sections += [f"<h2>{escape_html(heading)}</h2>", render_html_table(table)]
    if report.details:
        items = (
            f"<dt>{escape_html(name)}</dt><dd>{escape_html(value)}</dd>"
            for name, value in report.details.items()
        )
        sections += ["<h2>Settings</h2>", f"<dl>{''.join(items)}</dl>"]
    # The script comes before the blocks, so that the queries are listed while those are being parsed.
    return _SIGNATURE + "\n".join(
        [
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape_html(report.title)} - resift report</title>",
            f"<style>{style}</style>",
            "<main>",
            *sections,
            queries_section,
            "</main>",
            f'<footer class="note">resift {__version__}</footer>',
            index,
            f"<script>{script}</script>",
            blocks,
            "</html>\n",
        ]
    )


def _hash_source(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _render_verdicts(comparison: Comparison, last_run: str) -> str:
    """A verdict for each run that was tested against the baseline. That of `last_run` comes first."""
    measure = comparison.measures[0]
    tests = sorted(comparison.list_baseline_tests(measure), key=lambda test: test.run != last_run)
    if not tests:
        mean = comparison.means[comparison.baseline][measure]
        result = escape_html(f"{measure} is {mean:.4f}, over {_format_query_count(len(comparison.queries))}")
        return f'<div class="verdict"><p><b>{escape_html(comparison.baseline)}</b>: {result}.</p></div>'
    return "\n".join(_render_verdict(comparison, test) for test in tests)


def _render_verdict(comparison: Comparison, test: Difference) -> str:
    run, baseline = (f"<b>{escape_html(name)}</b>" for name in (test.run, comparison.baseline))
    before, after = (comparison.means[name][test.measure] for name in (comparison.baseline, test.run))
    change = f"{escape_html(test.measure)} goes from {before:.4f} to {after:.4f}"
    outcome = ""
    details = (
        f"Of {_format_query_count(len(comparison.queries))}, {test.wins:,} improved, "
        f"{test.losses:,} got worse and {test.ties:,} did not change."
    )
    if test.precision_gap:
        sentence = f"There is no verdict on {run} against {baseline}: {change}, but the precisions differ."
        details += f" The precisions ({escape_html(test.precision_gap)}) could explain the change."
    elif test.significant:
        outcome = "better" if test.mean > 0 else "worse"
        sentence = f"{run} is {outcome} than {baseline}: {change}."
        details += f" The difference is statistically significant (p = {test.p_holm:.2g})."
    else:
        sentence = f"{run} does not differ significantly from {baseline}: {change}."
        details += f" Chance could explain the difference (p = {test.p_holm:.2g})."
        if test.detectable:
            details += f" These queries can reliably detect a change of {test.detectable:.3f} or more."
    return f'<div class="verdict {outcome}"><p>{sentence}</p><p class="note">{details}</p></div>'


def _format_query_count(count: int) -> str:
    return "1 query" if count == 1 else f"{count:,} queries"
