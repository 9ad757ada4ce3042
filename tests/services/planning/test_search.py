"""The search for a plan, on a real profile and on faster and slower kinds of node."""

from collections import Counter

import pytest

from support.profiles import sample_profile, sped_up
from triptych.services.config.settings import Slo
from triptych.services.config.topology import Device, Role, Topology
from triptych.services.planning import advice, search
from triptych.services.planning.search import Planner, Question
from triptych.services.planning.simulation.prediction import Prediction
from triptych.services.planning.traffic import shapes_for

PROFILE = sample_profile()
SLO = Slo(ttft_seconds=8, token_seconds=0.1)
PICTURES = shapes_for(60, 20, 1, 0, PROFILE.files["low"])


def plan(profiles=(PROFILE,), shapes=PICTURES, slo=SLO, rate=None, **question):
    asked = Question(profiles, shapes, slo, rate, **question)
    plans = (planner := Planner(asked)).best_plans()
    said = [*advice.verdict(asked, plans, planner), *advice.extrapolations(asked, plans[0])]
    return plans, " ".join(said)


@pytest.mark.parametrize(("pictures", "reuse"), [(0.2, 0), (1, 0.5), (2.5, 0.9), (1, 1)])
def test_flags_give_shapes_in_their_proportions(pictures, reuse):
    file = PROFILE.files["high"]
    shapes = shapes_for(10, 5, pictures, reuse, file)
    assert sum(s.prompt_tokens - 10 for s in shapes) / len(shapes) == pytest.approx(
        pictures * file.tokens
    )
    new = sum(shape.new_units for shape in shapes) / len(shapes)
    assert new == pytest.approx(pictures * (1 - reuse) * file.units, abs=0.07)


@pytest.mark.slow
def test_each_role_goes_to_the_node_that_is_cheapest_for_it():
    nodes = sped_up(PROFILE, 8, 1, name="wide"), sped_up(PROFILE, 0.25, 4, name="quick")
    shapes = shapes_for(800, 20, 4, 0, PROFILE.files["low"])
    [best, *others], _ = plan(nodes, shapes, rate=6, prices={"wide": 1, "quick": 1})
    placed = {role: node.name for role, node in best.layout.nodes.items()}
    assert (placed[Role.ENCODER], placed[best.layout.prefills]) == ("wide", "quick")
    assert best.meets and best.prediction.attainment >= 0.9
    assert all(best.cost <= other.cost for other in others if other.meets)


@pytest.mark.slow
def test_a_budget_is_kept_for_each_node_and_neuron_never_hands_kv_over():
    nodes = PROFILE, sped_up(PROFILE, 3, 3, name="inf", device=Device.NEURON, tensor_parallel=2)
    for each in plan(nodes, budget={"cpu": 3, "inf": 4})[0]:
        layout, used = each.layout, {"cpu": 0, "inf": 0}
        for role, node in layout.nodes.items():
            used[node.name] += layout.sizes[role] * (
                2 if node.name == "inf" and role != "encoder" else 1
            )
            assert node.name == "cpu" or role in (Role.ENCODER, Role.LM)
        assert used["cpu"] <= 3 and used["inf"] <= 4


def test_it_says_when_not_splitting_wins():
    plans, said = plan(rate=0.1, budget={"": 8})
    assert (plans[0].layout.topology, plans[0].cost) == ("epd", 1)
    assert "Not splitting wins" in said


@pytest.mark.parametrize(("unsplit", "wins"), [(0.9, False), (0.999, True)])
def test_on_the_same_devices_the_plan_that_keeps_more_of_the_slo_wins(monkeypatch, unsplit, wins):
    def predict(layout, traffic, *_):
        attainment = unsplit if layout.topology is Topology.EPD else 1
        return Prediction(traffic.rate, attainment, (1, 2), (0.01, 0.02), Counter())

    monkeypatch.setattr(search, "predict", predict)
    plans, said = plan(rate=0.1)
    assert (plans[0].layout.topology is Topology.EPD) == wins
    assert ("at least as good" in said) == wins


def test_a_plan_that_keeps_the_slo_at_some_rate_precedes_one_that_never_does(monkeypatch):
    def predict(layout, traffic, *_):
        attainment = 0.85 if layout.topology is Topology.EPD else 1
        rate = 40 if layout.topology is Topology.EPD else 1
        return Prediction(rate, attainment, (1, 2), (0.01, 0.02), Counter([Role.LM]))

    monkeypatch.setattr(search, "predict", predict)
    plans, said = plan(rate=50, budget={"": 4})
    assert plans[-1].layout.topology == "epd"
    assert "These devices keep it up to" in said


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ({"slo": Slo(ttft_seconds=0.5), "rate": 1}, "Even on idle pools, 100% of first tokens"),
        ({"slo": Slo(token_seconds=0.001), "rate": 1}, "Even alone, a stream takes"),
        ({"rate": 50}, "These devices keep it up to"),
    ],
)
def test_it_says_why_no_plan_meets_the_slo(question, cause):
    plans, said = plan(budget={"": 2}, **question)
    assert not any(each.meets for each in plans)
    assert f"No plan meets the SLO. {cause}" in said


def test_it_says_where_it_is_outside_what_was_measured():
    shapes = [PICTURES[0]._replace(prompt_tokens=8000, cached_tokens=7000, unit_rows=200)]
    _, said = plan(shapes=shapes, slo=Slo(ttft_seconds=60), rate=0.001, budget={"": 1})
    assert "requests have up to 8020 tokens" in said and "units have up to 200 rows" in said
    assert "timed" not in plan(rate=0.1, budget={"": 1})[1]
