"""A real profile of SmolVLM on two cores, and traffic for it."""

from pathlib import Path

from triptych.services.config.settings import Slo
from triptych.services.config.topology import Role, Topology
from triptych.services.planning.layout import Layout
from triptych.services.planning.profile import read_profile
from triptych.services.planning.search import Planner, Question
from triptych.services.planning.traffic import Traffic, shapes_for

SAMPLE = Path(__file__).parents[1] / "services/planning/version-1.profile.json"
SHIFTING_SLO = Slo(ttft_seconds=10, token_seconds=0.1)


def sample_profile(**changes):
    return read_profile(SAMPLE).model_copy(update=changes)


def sped_up(profile, encoder=1, lm=1, **changes):
    """Another type of node, which runs each part so many times as fast."""
    fields = profile.model_dump() | changes
    for part, factor in (("encoder", encoder), ("lm", lm)):
        fields[part]["steps"] = [(size, s / factor, n) for size, s, n in fields[part]["steps"]]
    return type(profile).model_validate(fields)


def shifting_traffic(profile, devices, share=0.8):
    """Many pictures, long prompts and long answers. Each comes at the highest rate, in steps of
    2%, at which the formulas give it this share of the devices."""
    file, roles, phases = profile.files["low"], (Role.ENCODER, Role.PREFILL, Role.DECODE), []
    layout = Layout(Topology.E_P_D, dict.fromkeys(roles, profile), dict.fromkeys(roles, 1))
    for prompt, answer, pictures in ((30, 30, 2), (1500, 30, 0), (30, 600, 0)):
        shapes, rate = shapes_for(prompt, answer, pictures, 0, file), 0.1
        planner = Planner(Question([profile], shapes, SHIFTING_SLO, None))
        while sum(planner.needs(layout, 1.02 * rate).values()) < share * devices:
            rate *= 1.02
        phases.append(Traffic(rate, shapes))
    return phases
