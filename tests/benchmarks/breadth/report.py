"""The results as JSON, and the table, the gaps and the profiles that are made from them."""

import json
from dataclasses import dataclass

from benchmarks.breadth.workloads import FIGURES

VERSION = 1
OURS = "triptych"
READS = "reads"
PEER_MARKS = {"transformers": "t", "vllm": "v"}
HEADINGS = {"tower": "Tower", "prefill": "Prefill", "one": "One", "sixteen": "16 at once"}
# A figure is a gap if it misses both of these. A packed checkpoint has the third as well.
PEER_TARGET = 1.3
LIMIT_TARGET = 0.7
UNPACKED_TARGET = 0.9


@dataclass(frozen=True)
class Cell:
    """One figure of one row. Each ratio is of speeds, so more is better."""

    seconds: float
    of_limit: float
    peer: str = ""
    over_peer: float | None = None
    over_unpacked: float | None = None

    @property
    def attainment(self):
        """How much of its target the figure reaches."""
        reached = max(self.of_limit / LIMIT_TARGET, (self.over_peer or 0) / PEER_TARGET)
        if self.over_unpacked is None:
            return reached
        return min(reached, self.over_unpacked / UNPACKED_TARGET)

    def __str__(self):
        parts = [f"{self.over_peer:.1f}x {PEER_MARKS[self.peer]}"] if self.peer else []
        parts.append(f"{self.of_limit:.0%}")
        if self.over_unpacked is not None:
            parts.append(f"{self.over_unpacked:.2f} of unpacked")
        return ", ".join(parts)


class Report:
    """Keeps the file's earlier results, until the same engine runs the same row again. Triptych's
    results are kept apart for each precision."""

    def __init__(self, path, rows, precision):
        self._precision = precision
        self._path = path
        self._rows = rows
        saved = json.loads(path.read_text()) if path.exists() else {}
        if saved.get("version") != VERSION:
            saved = {"peaks": {}, "results": {}}
        self.peaks = saved["peaks"]  # Billions a second: of each precision's operations, and READS.
        self._results = saved["results"]

    def add(self, name, engine, result):
        self._results.setdefault(name, {})[self._key(engine)] = result
        self.save()

    def save(self):
        data = {"version": VERSION, "peaks": self.peaks, "results": self._results}
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(data, indent=1) + "\n")
        partial.replace(self._path)

    def _key(self, engine):
        return f"{OURS} {self._precision}" if engine == OURS else engine

    def _result(self, name, engine):
        return self._results.get(name, {}).get(self._key(engine), {})

    def _seconds(self, name, engine, figure):
        return self._result(name, engine).get("seconds", {}).get(figure)

    def _limit(self, work):
        """The seconds for an operation's arithmetic, or for its reads if those take longer."""
        arithmetic = work["flops"] / self.peaks[work["precision"]]
        return max(arithmetic, work["bytes"] / self.peaks[READS]) / 1e9

    def _peer_seconds(self, name, peer, figure):
        """A peer's time for the plain model stands in if it cannot run the row, or if it is slower
        with packed weights than without."""
        row = self._rows[name]
        own = self._seconds(name, peer, figure)
        plain = self._seconds(row.plain, peer, figure)
        return min(own, plain) if own and plain and row.is_packed else own or plain

    def cell(self, name, figure):
        row = self._rows[name]
        seconds = self._seconds(name, OURS, figure)
        if not seconds:
            return None
        work = self._result(name, OURS)["work"][figure]
        ratios = {"of_limit": sum(map(self._limit, work.values())) / seconds}
        peers = {peer: self._peer_seconds(name, peer, figure) for peer in PEER_MARKS}
        peers = {peer: theirs for peer, theirs in peers.items() if theirs}
        if peers:
            ratios["peer"] = min(peers, key=peers.get)
            ratios["over_peer"] = min(peers.values()) / seconds
        unpacked = self._seconds(row.plain, OURS, figure)
        if row.is_packed and unpacked and figure != "one":
            ratios["over_unpacked"] = unpacked / seconds
        return Cell(seconds, **ratios)

    def table(self):
        lines = [f"| Model | {' | '.join(HEADINGS.values())} |", "|---" * (1 + len(FIGURES)) + "|"]
        for name, row in self._rows.items():
            cells = [self.cell(name, figure) for figure in FIGURES]
            if any(cells):
                lines.append(f"| {row.title} | {' | '.join(map(_table_cell, cells))} |")
        return "\n".join([self._caption(), "", *lines])

    def _caption(self):
        def labels(engine):
            found = {self._result(name, engine).get("label") for name in self._rows}
            return " or ".join(sorted(found - {None}))

        peers = [f"{mark} is {labels(peer)}" for peer, mark in PEER_MARKS.items() if labels(peer)]
        precisions = dict.fromkeys((self._precision, "float32"))
        rates = [f"{self.peaks[name]:.0f} GOP/s in {name}" for name in precisions]
        return (
            f"{labels(OURS)}, in {self._precision}."
            " A cell has the speed over that of the fastest peer, in float32"
            f" ({'; '.join(peers) or 'none has run'}), and the share of the limit:"
            f" {', '.join(rates)}, and reads of {self.peaks[READS]:.0f} GB/s."
            " Missed targets are in bold."
        )

    def findings(self):
        """Lists the gaps, worst first, then figures above their limit, and what did not run."""
        cells = {
            f"{name} {figure}": cell
            for name in self._rows
            for figure in FIGURES
            if (cell := self.cell(name, figure))
        }
        ranked = sorted(cells.items(), key=lambda item: item[1].attainment)
        sections = {
            "Gaps, worst first": [
                f"{key}: {cell} ({cell.seconds * 1e3:.1f} ms)"
                for key, cell in ranked
                if cell.attainment < 1
            ],
            "Faster than the limit, so a peak is too low": [
                f"{key}: {cell}" for key, cell in ranked if cell.of_limit > 1
            ],
            "Not run": [
                f"{name}, {engine}: {error[:160]}"
                for name in self._rows
                for engine in (OURS, *PEER_MARKS)
                if (error := self._result(name, engine).get("error"))
            ],
        }
        return "\n\n".join(
            "\n- ".join([f"{title}:", *lines]) for title, lines in sections.items() if lines
        )

    def profile(self, name):
        result = self._result(name, OURS)
        lines = []
        for figure, operations in result.get("profile", {}).items():
            whole = sum(operations.values())
            lines.append(f"{f'{name} {figure}':52}{'ms':>9}{'share':>7}{'of limit':>10}")
            for operation, seconds in sorted(operations.items(), key=lambda item: -item[1]):
                work = result["work"][figure].get(operation)
                limit = self._limit(work) if work else 0
                reached = f"{limit / seconds:.0%}" if limit else ""
                lines.append(
                    f"  {operation:50}{seconds * 1e3:9.2f}{seconds / whole:7.0%}{reached:>10}"
                )
        return "\n".join(lines)


def _table_cell(cell):
    if not cell:
        return ""
    return f"**{cell}**" if cell.attainment < 1 else str(cell)
