"""The figures of a study."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from resift.data.collection import Collection
from resift.evaluation.significance import ALPHA
from resift.hashing import stable_hash
from resift.pipeline.stages import FIRST_STAGE
from resift.reporting.plots import BLUE, ORANGE, open_figure
from resift.reporting.tables import escape_control_characters
from resift.study.analysis import Analysis, build_score_matrix

_COLORS = (BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MAX_LENGTH_SAMPLES = 5000
"""For larger samples, the Shapiro-Wilk p-value is inaccurate."""


def plot_differences(analysis: Analysis, path: Path) -> None:
    """One panel per test set, with each arm's paired difference from the reference and its interval."""
    panels = {test.title: analysis.list_reference_contrasts(test.name) for test in analysis.spec.tests}
    with open_figure(path, height=0.5 + sum(0.7 + 0.3 * len(rows) for rows in panels.values())) as figure:
        column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (title, contrasts) in zip(column, panels.items(), strict=True):
            for row, contrast in enumerate(contrasts):
                mean, low, high, *_ = contrast.estimate
                fill_color = BLUE if contrast.is_significant else "white"
                axes.plot([low, high], [row, row], "|-", color=BLUE)
                axes.plot(mean, row, "o", color=BLUE, markerfacecolor=fill_color)
            axes.axvline(0, color="gray", linestyle="--")
            axes.set_yticks(range(len(contrasts)), [escape_control_characters(x.arm) for x in contrasts])
            axes.set_ylim(len(contrasts) - 0.4, -0.6)
            axes.set_title(escape_control_characters(title), loc="left", wrap=True)
            axes.grid(axis="x", alpha=0.3)
        column[-1].set_xlabel(
            f"{analysis.measure} minus that of {escape_control_characters(analysis.reference)}"
        )


def plot_scores(analysis: Analysis, path: Path) -> None:
    """One panel per test set, with each arm's mean, interval and per-seed means, and the first stage."""
    tests = analysis.spec.tests
    with open_figure(path, height=0.4 + 2.9 * len(tests)) as figure:
        for axes, test in zip(figure.subplots(len(tests), squeeze=False)[:, 0], tests, strict=True):
            _plot_test_set(axes, analysis, test.name)
            axes.set_title(escape_control_characters(test.title), loc="left", wrap=True)


def _plot_test_set(axes: Axes, analysis: Analysis, test_name: str) -> None:
    arms = [arm for arm in analysis.spec.arms if arm.name in analysis.arms]
    is_curve = all(arm.x is not None for arm in arms)
    # Ticks are evenly spaced, because x values are often geometric: 1, 2, 4, 8.
    ticks: list[Any] = sorted({arm.x or 0 for arm in arms}) if is_curve else [arm.name for arm in arms]
    series_names = list(dict.fromkeys(arm.series for arm in arms))
    for index, series in enumerate(series_names):
        offset = 0.08 * (index - (len(series_names) - 1) / 2) if is_curve else 0
        points = sorted(
            (ticks.index(arm.x if is_curve else arm.name) + offset, arm.name)
            for arm in arms
            if arm.series == series
        )
        means, lows, highs = np.array([analysis.estimates[test_name, name][:3] for _, name in points]).T
        color = _COLORS[index % len(_COLORS)]
        axes.errorbar(
            [x for x, _ in points],
            means,
            np.abs([means - lows, highs - means]),
            fmt="o-" if is_curve else "o",
            color=color,
            capsize=3,
            label=escape_control_characters(series) or "mean and 95% interval",
        )
        for x, name in points:
            seed_means = build_score_matrix(analysis.arms[name], test_name, analysis.measure).mean(axis=1)
            axes.plot([x + 0.035] * len(seed_means), seed_means, ".", color=color, alpha=0.45)
    if first_stage := analysis.estimates.get((test_name, FIRST_STAGE)):
        axes.axhline(first_stage.mean, color="gray", linestyle="--", label=FIRST_STAGE)
    axes.set_xticks(
        range(len(ticks)), [f"{tick:,g}" if is_curve else escape_control_characters(tick) for tick in ticks]
    )
    axes.set(
        xlabel=escape_control_characters(analysis.spec.axis),
        ylabel=analysis.measure,
        xlim=(-0.5, len(ticks) - 0.5),
    )
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def plot_lengths(collection: Collection, path: Path) -> str | None:
    """Plot the lengths of the relevant passages with a fitted normal distribution, and return a caption.

    With fewer than three lengths, or only equal ones, plot nothing and return None.
    """
    relevant_ids = {
        passage_id
        for grades in collection.qrels.values()
        for passage_id, grade in grades.items()
        if grade >= collection.relevance_level
    }
    texts = collection.corpus.find_texts(set(sorted(relevant_ids, key=stable_hash)[:_MAX_LENGTH_SAMPLES]))
    lengths = np.array([len(text.split()) for text in texts.values()])
    if len(lengths) < 3 or not np.ptp(lengths):
        return None
    with open_figure(path, height=2.8) as figure:
        axes = figure.subplots()
        x = np.linspace(0, np.percentile(lengths, 99.5) + 1, 200)
        axes.hist(lengths, 40, range=(0, x[-1]), density=True, color=BLUE, label="relevant passages")
        axes.plot(x, stats.norm.pdf(x, lengths.mean(), lengths.std()), color=ORANGE, label="fitted normal")
        axes.set(xlabel="Words", ylabel="Density")
        axes.legend(frameon=False)
    p_value = stats.shapiro(lengths).pvalue
    return (
        f"{len(lengths):,} relevant passages have a mean of {lengths.mean():.0f} words and a standard "
        f"deviation of {lengths.std():.0f}. The Shapiro-Wilk test "
        f"{'rejects' if p_value < ALPHA else 'does not reject'} a normal distribution (p = {p_value:.2g})."
    )
