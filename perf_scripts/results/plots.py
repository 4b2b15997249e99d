"""Plots as inline SVG, which needs no script, font or library, and follows the page's colours."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from statistics import fmean

from perf_scripts.results.text import printable

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 560, 280, 56, 16, 12, 40
MOST_POINTS = 300
Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    points: Sequence[Point]
    is_dashed: bool = False


@dataclass(frozen=True)
class Bars:
    name: str
    colour: str
    measured: float | None
    predicted: float


def text(content: str) -> str:
    return escape(printable(content))


def line_plot(title: str, lines: Sequence[Line], from_zero: bool = False) -> str:
    series = [(line, points) for line in lines if (points := _thinned(line.points))]
    if not series:
        return "<p>No step was measured.</p>"
    xs, ys = zip(*(point for _, points in series for point in points), strict=True)
    across, up = _ticks(min(xs), max(xs), least_step=1), _ticks(0 if from_zero else min(ys), max(ys))

    def x(value: float) -> str:
        return f"{LEFT + (value - across[0]) / (across[-1] - across[0]) * (WIDTH - LEFT - RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{HEIGHT - BOTTOM - (value - up[0]) / (up[-1] - up[0]) * (HEIGHT - TOP - BOTTOM):.1f}"

    parts = [f'<path class="grid" d="M{LEFT} {y(tick)}H{WIDTH - RIGHT}"/>' for tick in up]
    parts += [f'<text x="{LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{tick:g}</text>' for tick in up]
    parts += [f'<text x="{x(tick)}" y="{HEIGHT - 22}" text-anchor="middle">{tick:g}</text>' for tick in across]
    parts.append(f'<text x="{(LEFT + WIDTH) // 2}" y="{HEIGHT - 4}" text-anchor="middle">step</text>')
    for line, points in series:
        path = " ".join(f"{x(a)},{y(b)}" for a, b in [points[0], *points])  # twice, so that a lone point is a dot
        style = f'stroke="{line.colour}"' + (' class="dashed"' if line.is_dashed else "")
        parts.append(f'<polyline {style} points="{path}"><title>{text(line.name)}</title></polyline>')
    return _svg(title, WIDTH, HEIGHT, parts)


def bar_plot(title: str, rows: Sequence[Bars], show: Callable[[float], str]) -> str:
    width, names, pitch = 2 * WIDTH, 300, 36
    scale = (width - names - 170) / max((max(row.measured or 0, row.predicted) for row in rows), default=1)
    parts = []
    for place, row in enumerate(rows):
        top, short = place * pitch + 2, row.name if len(row.name) <= 42 else f"{row.name[:20]}...{row.name[-19:]}"
        parts.append(f'<text x="{names - 8}" y="{top + 18}" text-anchor="end">{text(short)}</text>')
        for kind, value, y in (("measured", row.measured, top), ("predicted", row.predicted, top + 15)):
            length, label = (value or 0) * scale, f"{show(value)} {kind}" if value else f"not {kind}"
            parts.append(
                f'<rect class="{kind}" x="{names}" y="{y}" width="{length:.1f}" height="13" fill="{row.colour}"/>'
            )
            parts.append(f'<text x="{names + length + 6:.1f}" y="{y + 11}">{label}</text>')
    return _svg(title, width, len(rows) * pitch, parts)


def _svg(title: str, width: int, height: int, parts: Sequence[str]) -> str:
    return f'<svg role="img" aria-label="{title}" viewBox="0 0 {width} {height}">{"".join(parts)}</svg>'


def _thinned(points: Sequence[Point]) -> list[Point]:
    """At most MOST_POINTS points, each the mean of an equal stretch."""
    finite = [point for point in points if math.isfinite(point[1])]
    stride = math.ceil(len(finite) / MOST_POINTS) or 1
    stretches = (finite[start : start + stride] for start in range(0, len(finite), stride))
    return [(fmean(x for x, _ in each), fmean(y for _, y in each)) for each in stretches]


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Two to seven round values that enclose the range."""
    rough = max((high - low) / 5, abs(high) * 1e-4, least_step) or 1
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
