"""Quality against latency, as inline SVG. It needs no plotting library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from resift.reporting.markup import escape_html, render_html_table
from resift.reporting.tables import Cell, Table

_WIDTH = 960
_HEIGHT = 340
_LEFT = 70
_RIGHT = _WIDTH - 24
_TOP = 24
_BOTTOM = _HEIGHT - 50
_COLOR_COUNT = 6
"""The number of `series-N` classes in the style sheet."""
_CHARACTER_WIDTH = 6.6
"""An estimate for the labels' font size, in SVG units."""


@dataclass(frozen=True)
class LatencyPoint:
    series: str
    """The points of one series share a color and a line."""
    label: str
    milliseconds: float
    quality: float
    is_selected: bool = False


@dataclass(frozen=True)
class LatencyChart:
    points: Sequence[LatencyPoint]
    latency_label: str
    quality_label: str
    budget_ms: float | None = None


class _Axis(NamedTuple):
    ticks: list[float]
    start: float
    end: float

    def get_coordinate(self, value: float) -> float:
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + fraction * (self.end - self.start), 1)


class _Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: _Box) -> bool:
        overlaps_horizontally = self.left < other.right and other.left < self.right
        return overlaps_horizontally and self.top < other.bottom and other.top < self.bottom


def render_latency_chart(chart: LatencyChart) -> str:
    """The chart, its legend and a table of its points. `chart.points` must not be empty."""
    max_latency = max(point.milliseconds for point in chart.points)
    # A budget far beyond every point would compress them all against the vertical axis.
    budget = chart.budget_ms if chart.budget_ms and chart.budget_ms <= 3 * max_latency else None
    qualities = [point.quality for point in chart.points]
    padding = max((max(qualities) - min(qualities)) / 12, 0.002)
    x_axis = _Axis(_compute_ticks(0, max(max_latency, budget or 0) * 1.02 or 1, 9), _LEFT, _RIGHT)
    y_axis = _Axis(
        _compute_ticks(max(min(qualities) - padding, 0), max(qualities) + padding, 6), _BOTTOM, _TOP
    )
    elements = _render_axes(chart, x_axis, y_axis)
    if budget:
        x = x_axis.get_coordinate(budget)
        elements += [
            f'<path class="over-budget" d="M{x},{_TOP}V{_BOTTOM}H{_RIGHT}V{_TOP}Z"/>',
            f'<path class="budget" d="M{x},{_TOP}V{_BOTTOM}"/>',
            f'<text x="{max(x, 120)}" y="{_TOP - 8}" text-anchor="end">budget: {budget:,g} ms</text>',
        ]
    series_names = dict.fromkeys(point.series for point in chart.points)
    color_classes = {series: f"series-{index % _COLOR_COUNT}" for index, series in enumerate(series_names)}
    legend = []
    for series, color_class in color_classes.items():
        points = [point for point in chart.points if point.series == series]
        elements.append(f'<g class="{color_class}">{_render_series(points, x_axis, y_axis)}</g>')
        legend.append(f'<li class="{color_class}">{escape_html(series)}</li>')
    elements += _render_labels(chart.points, color_classes, x_axis, y_axis)
    description = escape_html(f"{chart.quality_label} against {chart.latency_label}")
    return (
        f'<ul class="legend">{"".join(legend)}</ul><div class="scroll">'
        f'<svg id="latency" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{description}">'
        f"{''.join(elements)}</svg></div>"
        f"<details><summary>Values</summary>{render_html_table(_make_points_table(chart))}</details>"
    )


def _compute_ticks(low: float, high: float, max_interval_count: int) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten that cover `low` to `high`."""
    min_step = (high - low) / max_interval_count
    magnitude = 10.0 ** math.floor(math.log10(min_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_step)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _render_axes(chart: LatencyChart, x_axis: _Axis, y_axis: _Axis) -> list[str]:
    elements = [
        f'<text x="{x_axis.get_coordinate(tick)}" y="{_BOTTOM + 18}" text-anchor="middle">{tick:,g}</text>'
        for tick in x_axis.ticks
    ]
    decimal_count = max(2, math.ceil(-math.log10(y_axis.ticks[1] - y_axis.ticks[0]) - 1e-6))
    for tick in y_axis.ticks:
        y = y_axis.get_coordinate(tick)
        elements += [
            f'<path class="grid" d="M{_LEFT},{y}H{_RIGHT}"/>',
            f'<text x="{_LEFT - 10}" y="{y + 4}" text-anchor="end">{tick:.{decimal_count}f}</text>',
        ]
    return [
        *elements,
        f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 8}" text-anchor="middle">'
        f"{escape_html(chart.latency_label)}</text>",
        f'<text transform="translate(14,{(_TOP + _BOTTOM) / 2}) rotate(-90)" text-anchor="middle">'
        f"{escape_html(chart.quality_label)}</text>",
    ]


def _render_series(points: list[LatencyPoint], x_axis: _Axis, y_axis: _Axis) -> str:
    coordinates = []
    markers = []
    for point in sorted(points, key=lambda point: point.milliseconds):
        x = x_axis.get_coordinate(point.milliseconds)
        y = y_axis.get_coordinate(point.quality)
        coordinates.append(f"{x},{y}")
        name = ", ".join(filter(None, (point.series, point.label)))
        tooltip = escape_html(f"{name}: {point.quality:.4f}, {point.milliseconds:,.1f} ms")
        if point.is_selected:
            markers.append(f'<circle class="selected" cx="{x}" cy="{y}" r="9"/>')
        markers.append(f'<circle cx="{x}" cy="{y}" r="4.5"><title>{tooltip}</title></circle>')
    return f'<polyline points="{" ".join(coordinates)}"/>{"".join(markers)}'


def _render_labels(
    points: Sequence[LatencyPoint], color_classes: dict[str, str], x_axis: _Axis, y_axis: _Axis
) -> list[str]:
    """Each label goes above or below its point. Only the selected point's may be near another marker."""
    centers = {
        point: (x_axis.get_coordinate(point.milliseconds), y_axis.get_coordinate(point.quality))
        for point in sorted(points, key=lambda point: not point.is_selected)
    }
    occupied: list[_Box] = []
    elements = []
    for point, (x, y) in centers.items():
        text = f"selected: {point.label or point.series}" if point.is_selected else point.label
        width = _CHARACTER_WIDTH * len(text)
        left = max(_LEFT, min(x - width / 2, _WIDTH - width))
        boxes = [_Box(left, top, left + width, top + 13) for top in (y - 25, y + 10)]
        obstacles = occupied + [
            _Box(other_x - 8, other_y - 14, other_x + 8, other_y + 14)
            for other, (other_x, other_y) in centers.items()
            if other != point
        ]
        free_boxes = [box for box in boxes if box.bottom < _BOTTOM and not any(map(box.overlaps, obstacles))]
        if text and (free_boxes or point.is_selected):
            box = (free_boxes or boxes)[0]
            occupied.append(box)
            elements.append(
                f'<text class="label {color_classes[point.series]}{" selected" * point.is_selected}" '
                f'x="{left + width / 2:.1f}" y="{box.bottom - 2:.1f}" text-anchor="middle">'
                f"{escape_html(text)}</text>"
            )
    return elements


def _make_points_table(chart: LatencyChart) -> Table:
    rows: list[list[Cell]] = [
        [
            ", ".join(filter(None, (point.series, point.label))) + " (selected)" * point.is_selected,
            f"{point.milliseconds:,.1f}",
            float(point.quality),
        ]
        for point in chart.points
    ]
    return Table(["Configuration", chart.latency_label, chart.quality_label], rows)
