"""What `run` returns, as data, as text and as a plot."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from resift.data.trec import Run, RunView
from resift.errors import ResiftError
from resift.evaluation.comparison import Comparison
from resift.evaluation.run_record import RECORD_VERSION, RecordedRun, RunRecord
from resift.pipeline.stages import FIRST_STAGE
from resift.pipeline.tuning import DEPTH_TOLERANCE, Tuning
from resift.reporting.comparison import render_comparison
from resift.reporting.plots import BLUE, ORANGE, claim_plot, open_figure, plot_differences
from resift.reporting.tables import Cell, Table, escape_control_characters
from resift.version import __version__

MIN_RELIABLE_QUERY_COUNT = 50


@dataclass(frozen=True)
class RunSettings:
    """The settings that reproduce a run. `model` is the re-ranker's `info`. The fields are JSON keys."""

    data: str
    split: str
    candidates: str
    language: str
    depth: int
    fuse_weight: float | None
    model: dict[str, Any]
    cascade: dict[str, Any] | None = None
    ordered_by_bm25: bool = False
    """Whether the given candidates had no order, so that BM25's order is the first stage."""
    fuse_by: str = "scores"
    min_score: float | None = None


@dataclass(frozen=True)
class ScoringStatistics:
    """`truncated` counts the pairs that were not read in full. The fields are JSON keys."""

    queries: int
    pairs: int
    truncated: int
    seconds: float


@dataclass(frozen=True)
class RunResult:
    """A re-ranked run, its settings and, if there are judgments, the measures of each stage."""

    _stored_stages: dict[str, RunView] = field(repr=False)
    settings: RunSettings
    work: ScoringStatistics
    comparison: Comparison | None = field(repr=False)
    tuning: Tuning | None = field(repr=False)
    seen_queries: list[str] = field(default_factory=list, repr=False)
    """The ids of the queries that the model was trained or validated on."""
    include_seen: bool = False
    """Whether the measures include those queries."""

    @cached_property
    def stages(self) -> dict[str, Run]:
        """The run after each step, from the first stage to `run`. They are read into memory on first use."""
        return {name: dict(stage) for name, stage in self._stored_stages.items()}

    @cached_property
    def run(self) -> Run:
        """The final ranking. It is read into memory on first use."""
        run = RecordedRun(next(reversed(self._stored_stages.values())))
        run.record = RunRecord.from_dict(self.to_dict())
        return run

    @property
    def first_stage(self) -> Run:
        return self.stages[FIRST_STAGE]

    @property
    def seen(self) -> bool:
        return bool(self.seen_queries)

    def to_dict(self) -> dict[str, Any]:
        """What `resift run --json` prints, and what is written beside the run."""
        return {
            "resift": __version__,
            "version": RECORD_VERSION,
            **(self.comparison.to_dict() if self.comparison else {"means": {}}),
            "settings": asdict(self.settings),
            "seen": self.seen,
            "seen_queries": self.seen_queries,
            "include_seen": self.include_seen,
            "work": asdict(self.work),
            "tuning": asdict(self.tuning) if self.tuning else None,
        }

    def __str__(self) -> str:
        settings = self.settings
        lines = [
            f"{settings.data} ({settings.split}): {self.work.queries:,} queries, the top {settings.depth} of "
            f"{settings.candidates}{', ordered by BM25' if settings.ordered_by_bm25 else ''}",
            f"{settings.model['model']} in {settings.model['precision']}: {self.work.pairs:,} pairs in "
            f"{self.work.seconds:,.1f} s, {self.work.truncated:,} truncated",
        ]
        if settings.cascade:
            lines.append(
                f"The cascade found the top {settings.cascade['top_k']}. Deeper measures may be lower."
            )
        if not settings.depth:
            lines.append(
                "The model is tuned to no re-ranking, so the order is the first stage's. Set --depth."
            )
        if settings.fuse_weight and not self.tuning:
            lines.append(
                f"Fused with the first stage's {settings.fuse_by}, at weight {settings.fuse_weight:g}."
            )
        if settings.min_score:
            lines.append(
                f"The run has only the passages that score {settings.min_score:g} or more. "
                "--min-score 0 keeps all."
            )
        parts = ["\n".join(map(escape_control_characters, lines))]
        if self.comparison:
            parts.append(render_comparison(label_baseline(self.comparison, self.settings.ordered_by_bm25)))
        elif self.seen and not self.include_seen:
            parts.append(
                "There are no measures and no verdict: no judged query is left that the model was not "
                "trained or validated on.\nGive a table a split column with train, dev and test, and train "
                "again. --include-seen measures these queries anyway."
            )
        if self.tuning:
            parts.append(_format_tuning(self.tuning, settings.fuse_weight))
        return "\n\n".join(parts)

    def plot(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Plot the depth sweep if there was one, and otherwise each query's gain."""
        if self.tuning and self.tuning.sweep:
            _plot_sweep(self.tuning, path, overwrite)
        elif self.comparison:
            plot_differences(
                label_baseline(self.comparison, self.settings.ordered_by_bm25), path, overwrite=overwrite
            )
        else:
            raise ResiftError(
                "This run was not measured, so it has no plot. Add judged queries that are new to the model."
            )


def get_stage_name(stage: str, is_ordered_by_bm25: bool) -> str:
    """Name BM25's order in a table or plot. The keys in results do not depend on the data."""
    return "BM25 order" if is_ordered_by_bm25 and stage == FIRST_STAGE else stage


def label_baseline(comparison: Comparison, is_ordered_by_bm25: bool) -> Comparison:
    return comparison.rename_runs({FIRST_STAGE: get_stage_name(FIRST_STAGE, is_ordered_by_bm25)})


def _format_tuning(tuning: Tuning, weight: float | None) -> str:
    lines = []
    if tuning.sweep:
        header = [
            "Depth",
            "ms per query",
            f"{tuning.measure}, {tuning.source}",
            f"{tuning.measure}, reported",
        ]
        rows: list[list[Cell]] = [
            [row.depth, f"{row.milliseconds:,.0f}", row.tuning, row.reported] for row in tuning.sweep
        ]
        caption = "Times are fractions of one scoring pass, and exclude the first stage."
        lines += [
            Table(header, rows, caption, labels=0).render(),
            "",
            f"Recommended: --depth {tuning.recommended_depth}, "
            f"the smallest within {DEPTH_TOLERANCE} of the best."
            if tuning.recommended_depth
            else f"Recommended: no re-ranking. No depth gains more than {DEPTH_TOLERANCE}.",
        ]
    if weight is not None:
        lines.append(f"Fused with --fuse-weight {weight}: 0 is the model alone, 1 the first stage alone.")
    lines.append(f"Selected on {len(tuning.queries):,} {tuning.source} queries, which are not reported.")
    if len(tuning.queries) < MIN_RELIABLE_QUERY_COUNT:
        lines.append("With so few queries, the selection is noisy.")
    return "\n".join(lines)


def _plot_sweep(tuning: Tuning, path: str | Path, overwrite: bool) -> None:
    rows = tuning.sweep
    with claim_plot(Path(path), overwrite=overwrite), open_figure(path, height=4.5) as figure:
        axes = figure.subplots()
        axes.plot([row.reported for row in rows], "o-", color=BLUE, label="reported queries")
        axes.plot([row.tuning for row in rows], "s--", color=ORANGE, label=f"{tuning.source} queries")
        index = [row.depth for row in rows].index(tuning.recommended_depth or 0)
        axes.axvline(index, color="gray", linestyle=":", label=f"recommended: depth {rows[index].depth}")
        axes.set_xticks(range(len(rows)), [f"{row.depth}\n{row.milliseconds:,.0f} ms" for row in rows])
        axes.set(xlabel="Depth, and time per query (0 is the first stage alone)", ylabel=tuning.measure)
        axes.grid(axis="y", alpha=0.3)
        axes.legend(frameon=False)
