"""Draws goodput against cost, for a terminal and as SVG."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from triptych.services.bench.chart import COLORS, number

Point = tuple[float, float]  # A cost and a goodput.

COLUMNS, ROWS = 60, 12
WIDTH, HEIGHT, LEFT, BOTTOM = 560, 300, 60, 330


class Series(NamedTuple):
    """One plan's cost and goodput, and estimates of both for other sizes of its kind of cluster."""

    name: str
    plan: Point
    curve: Sequence[Point]


def _extent(series: Sequence[Series]) -> Point:
    points = [point for each in series for point in (each.plan, *each.curve)]
    return max(x for x, _ in points) or 1, max(y for _, y in points) or 1


def to_text(series: Sequence[Series], cost_name: str) -> str:
    """Each plan is drawn as its place among them, from 1. Dots are the first one's curve."""
    most_cost, most_goodput = _extent(series)
    grid = [[" "] * (COLUMNS + 1) for _ in range(ROWS + 1)]
    marks = [(str(place), each.plan) for place, each in enumerate(series, 1)]
    for mark, (cost, goodput) in reversed(marks + [(".", point) for point in series[0].curve]):
        grid[ROWS - round(ROWS * goodput / most_goodput)][round(COLUMNS * cost / most_cost)] = mark
    labels = {0: number(most_goodput), ROWS // 2: number(most_goodput / 2), ROWS: "0"}
    lines = [f"{labels.get(i, ''):>7} |{''.join(row)}".rstrip() for i, row in enumerate(grid)]
    axis = f"{'0':>10}{cost_name:^{COLUMNS - 6}}{number(most_cost):>6}"
    return "\n".join(["Goodput (requests/s)", *lines, f"{'+':>9}{'-' * (COLUMNS + 1)}", axis])


def to_svg(series: Sequence[Series], cost_name: str) -> str:
    (most_cost, most_goodput), shapes = _extent(series), []

    def at(cost: float, goodput: float) -> tuple[int, int]:
        x, y = LEFT + WIDTH * cost / most_cost, BOTTOM - HEIGHT * goodput / most_goodput
        return round(x), round(y)

    def text(x: float, y: float, content: str, style: str = 'text-anchor="middle"') -> None:
        shapes.append(f'<text x="{x}" y="{y}" {style}>{escape(content)}</text>')

    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y = at(share * most_cost, share * most_goodput)
        shapes.append(f'<path d="M{LEFT} {y}h{WIDTH}M{x} {BOTTOM}v-{HEIGHT}" stroke="#ddd"/>')
        text(x, BOTTOM + 16, number(share * most_cost))
        text(LEFT - 6, y + 4, number(share * most_goodput), 'text-anchor="end"')
    text(LEFT + WIDTH / 2, BOTTOM + 34, cost_name)
    text(LEFT, 18, "Goodput (requests/s): dots are simulated, lines estimated", "")
    for index, (name, plan, curve) in enumerate(series):
        color = COLORS[(2 * index + index // 3) % len(COLORS)]
        line = " ".join("{},{}".format(*at(*point)) for point in curve)
        shapes.append(f'<polyline points="{line}" fill="none" stroke="{color}"/>')
        shapes.append('<circle cx="{}" cy="{}" r="4" fill="{}"/>'.format(*at(*plan), color))
        text(LEFT, BOTTOM + 56 + 16 * index, name, f'fill="{color}"')
    size = f'width="{LEFT + WIDTH + 30}" height="{BOTTOM + 56 + 16 * len(series)}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
