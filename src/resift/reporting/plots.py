"""Plots. They need the `plot` extra."""

import textwrap
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

lazy import matplotlib
lazy from matplotlib.figure import Figure
lazy from PIL import Image  # A dependency of matplotlib.

from resift.errors import ResiftError, require_extra
from resift.evaluation.comparison import Comparison, compute_differences
from resift.fileio import atomic_write
from resift.outputs import OutputKind, claim_output
from resift.reporting.tables import escape_control_characters

BLUE = "#0072b2"
ORANGE = "#d55e00"

_TAG = "resift"
_TAG_KEYS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}
"""The metadata field of each format that marks a plot as resift's."""


def _has_tag(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".pdf":
        content = path.read_bytes()
        return content.startswith(b"%PDF") and f"/Creator ({_TAG})".encode() in content
    if suffix == ".png":
        with Image.open(path) as image:
            return image.info.get("Software") == _TAG
    try:
        return ElementTree.parse(path).findtext("{*}metadata//{*}creator//{*}title") == _TAG
    except ElementTree.ParseError:
        return False


_PLOT = OutputKind("plot", _has_tag)


def claim_plot(
    path: Path, *, overwrite: bool = False, inputs: Iterable[Path | None] = ()
) -> AbstractContextManager[None]:
    """`claim_output` for a plot, after checking that its format can be drawn."""
    _check_format(path)
    return claim_output(path, _PLOT, overwrite=overwrite, inputs=inputs)


def check_plot(path: Path, *, overwrite: bool = False, inputs: Iterable[Path | None] = ()) -> None:
    """Raise early if the plot cannot be written."""
    with claim_plot(path, overwrite=overwrite, inputs=inputs):
        pass


def _check_format(path: Path) -> None:
    if path.suffix.lower() not in _TAG_KEYS:
        raise ResiftError(f"Unsupported plot format: {path}. Use the suffix .png, .svg or .pdf.")
    with require_extra("plot", "A plot"):
        import_module("matplotlib")


@contextmanager
def open_figure(path: str | Path, height: float) -> Iterator[Figure]:
    """Yield a figure to draw on, then save it to `path`. Labels are not parsed as mathtext."""
    _check_format(Path(path))
    with matplotlib.rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        figure = Figure(figsize=(8, height), dpi=150, layout="constrained")
        yield figure
        with atomic_write(Path(path)) as draft:
            figure.savefig(draft, metadata={_TAG_KEYS[draft.suffix.lower()]: _TAG})


def plot_differences(comparison: Comparison, path: str | Path, *, overwrite: bool = False) -> None:
    """Draw each tested run's gain over the baseline on the first measure, query by query."""
    measure = comparison.measures[0]
    runs = comparison.evaluations
    differences = comparison.list_baseline_tests(measure)
    if not differences:
        raise ResiftError("A plot shows the differences between runs. Give two or more.")
    with (
        claim_plot(Path(path), overwrite=overwrite),
        open_figure(path, 0.6 + 2.8 * len(differences)) as figure,
    ):
        panels = figure.subplots(len(differences), squeeze=False, sharey=True)[:, 0]
        for axes, test in zip(panels, differences, strict=True):
            values = sorted(
                compute_differences(runs[comparison.baseline], runs[test.run], measure), reverse=True
            )
            axes.stairs(
                [max(value, 0) for value in values], fill=True, color=BLUE, label=f"wins: {test.wins}"
            )
            axes.stairs(
                [min(value, 0) for value in values], fill=True, color=ORANGE, label=f"losses: {test.losses}"
            )
            axes.axhline(0, color="black", linewidth=0.6)
            axes.axhline(
                test.mean, color="black", linestyle="--", linewidth=1, label=f"mean: {test.mean:+.4f}"
            )
            if test.low is not None:
                axes.axhspan(
                    test.low, test.high, color="black", alpha=0.12, linewidth=0, label="95% interval"
                )
            axes.set_title(
                textwrap.fill(escape_control_characters(f"{test.run} minus {comparison.baseline}"), 70)
            )
            axes.set(xlim=(0, len(values)), ylabel=f"Difference in {measure}")
            axes.legend(frameon=False, loc="upper right", ncols=2)
        panels[-1].set_xlabel("Queries, from the largest gain to the largest loss")
