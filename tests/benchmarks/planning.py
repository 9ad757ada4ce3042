"""In simulation: rebalancing beside every fixed split of the same devices. Then the time that
`triptych plan` takes for 200 devices."""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

from support.processes import SMOLVLM, triptych
from support.profiles import SAMPLE, SHIFTING_SLO, shifting_traffic, sped_up
from support.rebalancing import Supervised, config_for, fixed_goodput, splits
from triptych.services.planning.profile import read_profile

PLANS = {
    "a picture in low detail": ("--pictures", 1, "--detail", "low", "--slo-ttft", 8),
    "whole photographs": ("--pictures", 1, "--reuse", 0.5, "--slo-ttft", 8),
    "long prompts": ("--prompt-tokens", 4000, "--slo-ttft", 20),
    "long answers": ("--answer-tokens", 2000),
}
FAST = "--pictures", 1, "--answer-tokens", 300, "--slo-ttft", 1, "--slo-itl", 0.02


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", type=Path, default=SAMPLE, help="One of SmolVLM.")
    parser.add_argument("--devices", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=900, help="For each shape of traffic.")
    parser.add_argument("--share", type=float, default=0.8, help="Of the devices, that each needs.")
    parser.add_argument("--only", choices=("rebalancing", "plans"))
    given = parser.parse_args()
    if given.only != "plans":
        rebalancing(read_profile(given.profile), given.devices, given.seconds, given.share)
    if given.only != "rebalancing":
        plans(given.profile)


def plans(file):
    with tempfile.TemporaryDirectory() as folder:
        fast = sped_up(read_profile(file), 100, 30, name="fast")
        (other := Path(folder, "fast.json")).write_text(fast.model_dump_json())
        cases = {name: ("--profile", file, *flags) for name, flags in PLANS.items()}
        cases["photographs on nodes 30 to 100 times as fast"] = "--profile", other, *FAST
        both = "--profile", file, "--profile", other, "--devices", "fast=20"
        cases["photographs on both kinds"] = *both, *PLANS["whole photographs"]
        for name, flags in cases.items():
            began = time.monotonic()
            triptych("plan", SMOLVLM, "--devices", 200, *flags, check=True)
            print(f"a plan for 200 devices, {name}: {time.monotonic() - began:.0f} s", flush=True)


def rebalancing(profile, devices, seconds, share):
    phases, config = shifting_traffic(profile, devices, share), config_for(SHIFTING_SLO, devices)
    print("offered:", ", ".join(f"{phase.rate:.2f}" for phase in phases), "requests a second")
    best, split = max(
        (fixed_goodput(profile, s, phases, seconds, SHIFTING_SLO), s) for s in splits(devices)
    )
    print(f"best fixed split {split}: {best:.2f} requests a second")
    for start_seconds in (30, 120):
        supervised = Supervised(profile, config, split, start_seconds)
        goodput = supervised.run(phases, seconds)
        moves = " ".join(str(sizes) for sizes, _ in itertools.groupby(supervised.history))
        print(
            f"replicas start in {start_seconds} s: {goodput:.2f} ({goodput / best:.2f}x) by {moves}"
        )


if __name__ == "__main__":
    main()
