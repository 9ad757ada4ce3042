"""What `triptych plan` predicts for this machine, beside `triptych bench --only open`.

The profile times steps of fixed sizes on a cluster of its own. It sees none of these loads.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from support.processes import SMOLVLM, served, triptych
from triptych.services.config.settings import Slo
from triptych.services.planning.profile import read_profile
from triptych.services.planning.search import Planner, Question
from triptych.services.planning.simulation.cluster import SimulatedCluster
from triptych.services.planning.simulation.prediction import latencies
from triptych.services.planning.traffic import shapes_for

PROMPT_TOKENS = 28  # About those of the open loop's text, with the template's.
SLO = Slo(ttft_seconds=5, token_seconds=0.1)
# Requests a second, the share with a new picture, and an answer's tokens.
LOADS = {
    "long answers": (0.6, 0, 200),
    "mixed": (0.7, 0.25, 48),  # Half have a picture or meet one, so the median is unsteady.
    "pictures": (0.28, 1, 16),
    "few pictures": (0.8, 0.1, 100),
}
SIMULATED_RUNS = 40


def simulated_medians(layout, shapes, rate, share, requests):
    """How far chance alone moves a run's median: its 5th and 95th percentiles over simulated runs
    of the same length. As in the bench, the pictures are evenly spaced."""
    medians, kinds = [], (min(shapes), max(shapes))
    for seed in range(SIMULATED_RUNS):
        cluster, rng, sent = SimulatedCluster(layout), random.Random(seed), []
        for index in range(requests):
            cluster.clock.run_until(cluster.clock.now + rng.expovariate(rate))
            sent.append(cluster.submit(kinds[int((index + 1) * share) > int(index * share)]))
        cluster.clock.run_until(cluster.clock.now + 600)
        medians.append(statistics.median(latencies(request)[0] for request in sent))
    low, *_, high = statistics.quantiles(medians, n=20)
    return low, high


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="Multiplies the rates.")
    parser.add_argument("--seconds", type=float, default=240, help="For each load.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--save-profile", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file, report = given.save_profile or Path(folder, "profile.json"), Path(folder, "report")
        triptych("plan", SMOLVLM, "--precision", "float32", "--save-profile", file, check=True)
        profile = read_profile(file)
        (config := Path(folder, "quiet.yaml")).write_text("{version: 1, log_requests: false}")
        with served(SMOLVLM, "--config", config, "--precision", "float32") as cluster:
            for index, (name, (rate, share, answer)) in enumerate(LOADS.items()):
                rate *= given.scale
                shapes = shapes_for(PROMPT_TOKENS, answer, share, 0, profile.files["low"])
                plans = Planner(Question([profile], shapes, SLO, rate)).best_plans()
                [plan] = [each for each in plans if each.layout.topology == "e-pd"]
                predicted, requests = plan.prediction, round(rate * given.seconds)
                low, high = simulated_medians(plan.layout, shapes, rate, share, requests)
                print(f"{name}, median first token of a simulated run: {low:.3g} to {high:.3g}")
                load = ("--rate", rate, "--picture-share", share, "--answer-tokens", answer)
                size = ("--requests", requests, "--seed", 10 * given.seed + index)
                target = ("--only", "open", "--url", cluster.url, "--json", report)
                triptych("bench", *target, *load, *size, check=True)
                figures = json.loads(report.read_text())["figures"]
                for what, ours, theirs in (
                    ("goodput", predicted.goodput, figures["open_goodput_req_s"]),
                    ("median first token", predicted.ttft[0], figures["open_ttft_p50_s"]),
                    (
                        "share within the SLO",
                        predicted.attainment,
                        figures["open_within_slo_share"],
                    ),
                ):
                    error = f"{ours / theirs - 1:+.0%}"
                    line = f"{name}, {what}: predicted {ours:.3g}, measured {theirs:.3g} ({error})"
                    print(line, flush=True)


if __name__ == "__main__":
    main()
