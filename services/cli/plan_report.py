"""What `triptych plan` prints and draws."""

import math
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from triptych.services.bench.chart import number
from triptych.services.planning import advice, chart
from triptych.services.planning.search import Plan, Planner, Question


def show(question: Question, plans: Sequence[Plan], planner: Planner) -> None:
    table = Table("", "topology", "pools", box=None, pad_edge=False)
    for title in ("goodput\n(req/s)", "within\nSLO", "first token\np50, p90 (s)"):
        table.add_column(title, justify="right")
    table.add_column("a token\np50, p90 (s)", justify="right")
    table.add_column(_cost_name(question).replace(" ", "\n", 1), justify="right")
    table.add_column("bottleneck")
    is_mixed = len(question.profiles) > 1
    for place, plan in enumerate(plans, 1):
        prediction = plan.prediction
        layout = plan.layout
        pools = (
            f"{layout.sizes[role]} {role}" + (f" on {node.name}" if is_mixed else "")
            for role, node in layout.nodes.items()
        )
        figures = number(prediction.goodput), f"{prediction.percent}%"
        times = (", ".join(map(_seconds, pair)) for pair in (prediction.ttft, prediction.token))
        cells = "\n".join(pools), *figures, *times, number(plan.cost), plan.bottleneck
        table.add_row(str(place), layout.topology, *cells)
    console = Console(markup=False, highlight=False)
    console.width = max(console.width, 110)  # A narrower table would cut its figures off.
    console.print(table)
    if question.one_machine:
        console.print("All pools share one machine. For more, give --devices or --price.")
    else:
        print(f"\n{chart.to_text(_series(plans, planner), _cost_name(question))}\n")
    for sentence in advice.verdict(question, plans, planner):
        print(sentence)
    for guess in advice.extrapolations(question, plans[0]):
        print(f"Outside what was measured: {guess}.")


def svg(question: Question, plans: Sequence[Plan], planner: Planner) -> str:
    series = _series(plans, planner, can_grow=not question.one_machine)
    return chart.to_svg(series, _cost_name(question))


def _series(plans: Sequence[Plan], planner: Planner, can_grow: bool = True) -> list[chart.Series]:
    on_time = (can_grow and plan.prediction.attainment > 0.5 for plan in plans)
    curves = (planner.curve(plan) if ok else [] for plan, ok in zip(plans, on_time, strict=True))
    return [
        chart.Series(_name(plan), (plan.cost, plan.prediction.goodput), curve)
        for plan, curve in zip(plans, curves, strict=True)
    ]


def _name(plan: Plan) -> str:
    nodes = ", ".join(f"{role} on {node.name}" for role, node in plan.layout.nodes.items())
    return f"{plan.layout.topology}: {nodes}"


def _cost_name(question: Question) -> str:
    return "price an hour" if question.prices else "devices"


def _seconds(value: float) -> str:
    return "never" if value == math.inf else number(value)
