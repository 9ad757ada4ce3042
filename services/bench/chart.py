"""Draws runs side by side as SVG: a panel for each figure, and a bar for each run."""

import io
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TITLES = {
    "photo_ttft_s": "First token, new photograph",
    "followup_ttft_s": "First token, second question",
    "reuse_ttft_s": "First token, same picture, new opening",
    "screen_ttft_s": "First token, screenshot with one change",
    "decode_1_tok_s": "Decoding, one stream",
    "decode_16_tok_s": "Decoding, 16 streams",
    "mixed_stall_s": "Longest silence beside a new picture",
    "mixed_photo_ttft_s": "First token for that picture",
    "open_ttft_p50_s": "Open loop: first token, median",
    "open_ttft_p99_s": "Open loop: first token, p99",
    "open_itl_p50_s": "Open loop: inter-token latency, median",
    "open_itl_p99_s": "Open loop: inter-token latency, p99",
    "open_output_tok_s": "Open loop: throughput",
    "open_goodput_req_s": "Open loop: goodput",
    "open_within_slo_share": "Open loop: share within the SLO",
    "open_failed_count": "Open loop: failed requests",
}
UNITS = {"_tok_s": "tokens/s", "_req_s": "requests/s", "_s": "seconds"}


def title(figure: str) -> str:
    unit = next((unit for suffix, unit in UNITS.items() if figure.endswith(suffix)), None)
    return TITLES.get(figure, figure) + (f" ({unit})" if unit else "")


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def new_figure(width: float, height: float) -> "Figure":
    """An empty figure, with its size in inches."""
    from matplotlib import figure, rcParams  # Slow to import, so `--help` goes without.

    # Labels are users' text: they stay text in the file, and a dollar sign begins no formula.
    rcParams.update({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9})
    return figure.Figure(figsize=(width, height), layout="constrained")


def svg_of(drawing: "Figure") -> str:
    file = io.StringIO()
    drawing.savefig(file, format="svg")
    return file.getvalue()


def to_svg(runs: Mapping[str, Mapping[str, float]]) -> str:
    figures = list(dict.fromkeys(figure for run in runs.values() for figure in run))
    rows = max(1, math.ceil(len(figures) / 2))
    drawing = new_figure(10, rows * (0.5 + 0.25 * len(runs)))
    for place, figure in enumerate(figures, 1):
        panel = drawing.add_subplot(rows, 2, place, xticks=[], xmargin=0.15, frame_on=False)
        panel.set_title(title(figure), loc="left", fontweight="bold")
        panel.set_yticks(range(len(runs)), [label[-22:] for label in runs])
        panel.set_ylim(len(runs) - 0.5, -0.5)
        for row, run in enumerate(runs.values()):
            if figure in run:
                bar = panel.barh(row, run[figure], color=f"C{row}")
                panel.bar_label(bar, [number(run[figure])], padding=4)
        panel.set_xlim(left=0)
    return svg_of(drawing)
