"""What `tune` returns, as data, as text and as the content of a report."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from resift.evaluation.comparison import Comparison
from resift.pipeline.results import MIN_RELIABLE_QUERY_COUNT, label_baseline
from resift.ranking.settings import RankingSettings
from resift.reporting.comparison import render_comparison
from resift.reporting.html_report import Report
from resift.reporting.latency_chart import LatencyChart, LatencyPoint
from resift.reporting.tables import Cell, Table, escape_control_characters
from resift.tuning.options import TuningOptions
from resift.tuning.selection import Trial, find_best_trial, list_eligible_trials
from resift.tuning.threshold import ThresholdMeasures
from resift.version import __version__


@dataclass(frozen=True)
class TuningResult:
    """The selected model and settings, the trials that they won, and their measures on other queries."""

    data: str
    options: TuningOptions
    models: list[str]
    trials: list[Trial] = field(repr=False)
    selected: Trial = field(repr=False)
    settings: RankingSettings
    """Those of `selected`, with the threshold."""
    tuning_source: str
    """`dev` or `held-out`."""
    tuning_queries: list[str] = field(repr=False)
    comparison: Comparison = field(repr=False)
    """The first stage and the tuned model, on the reported queries."""
    thresholds: list[ThresholdMeasures] = field(repr=False)
    """On the reported queries: without a threshold and, if one was selected, with it."""
    truncated_count: int = 0
    """The reported queries' pairs that the model did not read in full."""
    ordered_by_bm25: bool = False

    @property
    def model(self) -> str:
        """The source of the tuned model's weights. With no re-ranking, it is the model that came closest."""
        return self.models[self.selected.model_index]

    def to_dict(self) -> dict[str, Any]:
        """What `resift tune --json` prints."""
        return {
            "resift": __version__,
            **self.comparison.to_dict(),
            "data": self.data,
            "options": asdict(self.options),
            "model": self.model,
            "settings": asdict(self.settings),
            "p95_ms": self.selected.p95_ms,
            "tuning": {"source": self.tuning_source, "queries": self.tuning_queries},
            "trials": [
                {
                    "model": self._get_model_name(trial),
                    "settings": asdict(trial.settings),
                    "quality": trial.quality,
                    "p95_ms": trial.p95_ms,
                    "fits_budget": trial.fits_budget,
                    "selected": trial is self.selected,
                }
                for trial in self.trials
            ],
            "thresholds": list(map(asdict, self.thresholds)),
            "truncated": self.truncated_count,
        }

    def __str__(self) -> str:
        budget = f"a p95 budget of {self.options.budget_ms:g} ms" if self.options.budget_ms else "no budget"
        title = (
            f"{self.data}: tuned on {len(self.tuning_queries):,} {self.tuning_source} queries, with {budget}"
        )
        comparison = render_comparison(label_baseline(self.comparison, self.ordered_by_bm25))
        return "\n\n".join(
            [
                escape_control_characters(title),
                self._make_trial_table().render(),
                "\n".join(map(escape_control_characters, self._describe_selection())),
                f"Measured once, on {len(self.comparison.queries):,} other queries:\n{comparison}",
                self._make_threshold_table().render(),
            ]
        )

    def _describe_selection(self) -> list[str]:
        """Sentences: what was selected, why, and what a user must know to deploy it."""
        sentences = self._describe_no_reranking() if self.settings.depth == 0 else self._describe_reranking()
        if len(self.tuning_queries) < MIN_RELIABLE_QUERY_COUNT:
            sentences.append(
                f"Too few queries for a reliable selection: {len(self.tuning_queries)} were tuned on, and "
                f"{MIN_RELIABLE_QUERY_COUNT} or more are needed. Judge more queries before you deploy it."
            )
        return sentences

    def complete_report(self, report: Report) -> Report:
        """Add the selection to a report of the reported queries."""
        tables = {
            "Precision and recall": self._make_threshold_table(),
            f"Settings tried on the {self.tuning_source} queries": self._make_trial_table(),
        }
        summary = " ".join(self._describe_selection())
        return replace(report, latency=self._make_latency_chart(), summary=summary, tables=tables)

    def _make_latency_chart(self) -> LatencyChart:
        points = [
            LatencyPoint(
                (self._get_model_name(trial) or "first stage") + ", cascade" * trial.settings.cascade,
                "" if trial.settings.depth == 0 else f"depth {trial.settings.depth or 'all'}",
                trial.p95_ms,
                trial.quality,
                is_selected=trial is self.selected,
            )
            for trial in self.trials
        ]
        quality_label = f"{self.options.measure} on {self.tuning_source} queries"
        return LatencyChart(points, "p95 latency (ms)", quality_label, self.options.budget_ms)

    @cached_property
    def _eligible_trials(self) -> list[Trial]:
        return list_eligible_trials([trial for trial in self.trials if trial.fits_budget])

    @property
    def _best_trial(self) -> Trial:
        return find_best_trial(self._eligible_trials)

    def _get_model_name(self, trial: Trial) -> str | None:
        return None if trial.settings.depth == 0 else self.models[trial.model_index]

    def _describe_no_reranking(self) -> list[str]:
        if sum(trial.fits_budget for trial in self.trials) == 1:
            reason = "No model fits the budget, even at the smallest depth."
        else:
            reason = "No setting within the budget is significantly better than the first stage."
        return ["Selected: no re-ranking.", reason, "The tuned model returns passages in first-stage order."]

    def _describe_reranking(self) -> list[str]:
        settings = self.settings
        sentences = [
            f"Selected: {self.model}, {settings}.",
            f"Its p95 latency is {self.selected.p95_ms:.1f} ms. "
            f"It is the fastest eligible setting within noise of the best, {self._best_trial.quality:.4f}.",
        ]
        if settings.fuse_weight and settings.fuse_by == "scores":
            sentences.append(
                "Each call needs first_stage_scores. If you have none, tune with --fusion ranks."
            )
        if not settings.min_score and self.options.min_recall < 1:
            sentences.append(
                f"There is no threshold: these queries show none that clearly raises precision and keeps "
                f"{self.options.min_recall:.0%} of the relevant results."
            )
        if self.truncated_count:
            sentences.append(f"The model did not read all of {self.truncated_count:,} reported pairs.")
        return sentences

    def _make_trial_table(self) -> Table:
        rows: list[list[Cell]] = [
            [
                self._get_model_name(trial) or "first stage",
                "all" if trial.settings.depth is None else trial.settings.depth,
                f"{trial.settings.fuse_weight:g}",
                "yes" if trial.settings.cascade else "no",
                f"{trial.p95_ms:,.1f}",
                trial.quality,
                self._get_status(trial),
            ]
            for trial in self.trials
        ]
        header = ["Model", "Depth", "Fusion", "Cascade", "p95 ms", self.options.measure, "Status"]
        return Table(
            header, rows, "Latency is of one query at a time on this machine, without the first stage."
        )

    def _get_status(self, trial: Trial) -> str | None:
        if trial is self.selected:
            return "selected"
        if trial is self._best_trial:
            return "best"
        if not trial.fits_budget:
            return "over budget"
        return None if trial in self._eligible_trials or trial.settings.depth == 0 else "no significant gain"

    def _make_threshold_table(self) -> Table:
        rows: list[list[Cell]] = [
            [
                f"{row.min_score:g}" if row.min_score else "none",
                f"{row.passages_per_query:.1f}",
                row.precision,
                row.recall,
                row.empty_queries,
            ]
            for row in self.thresholds
        ]
        header = ["Minimum score", "Passages per query", "Precision", "Recall", "Queries with no result"]
        return Table(
            header, rows, f"Of the top {self.options.top_k}. Unjudged passages count as not relevant."
        )
