"""Draws runs side by side as SVG: a panel a figure, a bar a run."""

from collections.abc import Mapping
from html import escape

COLORS = ("#1f6feb", "#0b3a82", "#8b949e", "#57606a", "#bf8700", "#1a7f37")
PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW, HEADING = 420, 150, 200, 19, 40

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


def to_svg(runs: Mapping[str, Mapping[str, float]]) -> str:
    figures = list(dict.fromkeys(figure for run in runs.values() for figure in run))
    panel_height, shapes = HEADING + ROW * len(runs), []

    def text(x: float, y: float, content: str, style: str = "") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y}" {style}>{escape(content)}</text>')

    for index, figure in enumerate(figures):
        left, top = 12 + index % 2 * PANEL_WIDTH, index // 2 * panel_height + 24
        text(left, top, title(figure), 'font-weight="bold"')
        longest = max(run.get(figure, 0) for run in runs.values()) or 1
        for row, (label, run) in enumerate(runs.items()):
            if figure not in run:
                continue
            x, y = left + LABEL_WIDTH, top + ROW * (row + 1)
            width, color = max(1, BAR_WIDTH * run[figure] / longest), COLORS[row % len(COLORS)]
            text(x - 8, y, label[-22:], 'text-anchor="end"')
            stroke = f'stroke="{color}" stroke-width="13"'
            shapes.append(f'<path d="M{x} {y - 4}h{width:.0f}" {stroke}/>')
            text(x + width + 6, y, number(run[figure]))
    size = f'width="{2 * PANEL_WIDTH + 12}" height="{-(-len(figures) // 2) * panel_height + 4}"'
    font = 'font-family="sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
