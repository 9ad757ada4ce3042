"""Times every family, checkpoint format and task, beside peers and the machine's limit.

Results join those that the JSON file already has. So `--engines triptych` times Triptych again
beside the peers' earlier figures, and `--engines none` only prints the table.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.breadth.forking import run_forked
from benchmarks.breadth.ours import Triptych
from benchmarks.breadth.peaks import measure_peak
from benchmarks.breadth.report import OURS, READS, Report
from benchmarks.breadth.rows import ROWS
from benchmarks.breadth.transformers_peer import Transformers
from benchmarks.breadth.vllm_process import VllmProcess
from benchmarks.breadth.workloads import measure
from support.vllm_engine import VLLM_PYTHON
from triptych.runners.backends.cpu.library import resolve_precision
from triptych.runners.interface.precision import Precision
from triptych.services.runtime.machine import usable_cores

ENGINES = (OURS, "transformers", "vllm")


def _names_among(known):
    def parse(text):
        names = [] if text == "none" else text.split(",")
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]} is not among {', '.join(known)}")
        return names

    return parse


def _rates(text):
    return {name: float(rate) for name, rate in (pair.split("=") for pair in text.split(","))}


def parse_arguments():
    engines = [name for name in ENGINES if name != "vllm" or Path(VLLM_PYTHON).exists()]
    cache = Path(tempfile.gettempdir(), "triptych-breadth")
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", type=_names_among(ROWS), default=list(ROWS), help=", ".join(ROWS))
    add("--engines", type=_names_among(engines), default=engines, help=", ".join(engines))
    add("--precision", type=Precision, default=Precision.AUTO, help="Triptych's; peers use float32")
    add("--compiled", action="store_true", help="let vLLM compile each model, which takes minutes")
    add("--profile", action="store_true", help="print Triptych's time by operation")
    add("--peaks", type=_rates, default={}, help="known ones: float32=203,int16=330,reads=33")
    add("--cache", type=Path, default=cache, help="the folder for 35 GB of checkpoints, and logs")
    add("--json", type=Path, help="the results; by default, breadth.json in the cache")
    arguments = parser.parse_args()
    arguments.precision = str(resolve_precision(arguments.precision))
    return arguments


def set_peaks(report, arguments, logs):
    """Measures the peaks that neither the arguments nor the JSON file have."""
    report.peaks |= arguments.peaks
    if missing := {READS, "float32", arguments.precision} - report.peaks.keys():
        measured = run_forked(
            lambda: {name: measure_peak(usable_cores(), name) for name in missing},
            logs / "peaks.log",
        )
        if "error" in measured:
            sys.exit(f"The peaks could not be measured: {measured['error']}")
        report.peaks |= measured
    report.save()


def run_row(name, engines, report, arguments, logs):
    """Engines take their turns within a row, so that they meet the same machine."""
    row = ROWS[name]
    written = run_forked(
        lambda: {"folder": str(row.model.folder(arguments.cache))}, logs / f"{name}.log"
    )
    if "error" in written:
        print(f"{name}: no checkpoint: {written['error']}", flush=True)
        report.add(name, OURS, written)
        return
    options = {key: getattr(arguments, key) for key in ("precision", "compiled", "profile")}
    job = replace(row.job, folder=written["folder"], threads=usable_cores(), **options)
    for engine, run in engines.items():
        if engine != OURS and job.model_impl != "auto":
            continue  # For a peer, this is the plain row.
        started = time.monotonic()
        result = run(job, logs / f"{name}-{engine}.log")
        report.add(name, engine, result)
        times = [f"{figure} {s * 1e3:.1f} ms" for figure, s in result.get("seconds", {}).items()]
        outcome = ", ".join([*times, result.get("error", "")[:120]]).strip(", ")
        print(f"{name}, {engine} ({time.monotonic() - started:.0f} s): {outcome}", flush=True)
    if arguments.profile:
        print(report.profile(name), flush=True)


def _measure_forked(engine_class, job, log):
    return run_forked(partial(measure, engine_class, job), log)


def main():
    arguments = parse_arguments()
    logs = arguments.cache / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    path = arguments.json or arguments.cache / "breadth.json"
    report = Report(path, ROWS, arguments.precision)
    set_peaks(report, arguments, logs)
    with contextlib.ExitStack() as stack:
        runs = {
            OURS: partial(_measure_forked, Triptych),
            "transformers": partial(_measure_forked, Transformers),
        }
        if "vllm" in arguments.engines:
            process = VllmProcess(VLLM_PYTHON, usable_cores(), logs / "vllm.log")
            runs["vllm"] = stack.enter_context(contextlib.closing(process)).measure
        engines = {name: runs[name] for name in arguments.engines}
        for name in arguments.only:
            run_row(name, engines, report, arguments, logs)
    path.with_suffix(".md").write_text(report.table() + "\n")
    print(
        f"\n{report.table()}\n\n{report.findings()}\n\nResults are in {path}, and logs in {logs}."
    )


if __name__ == "__main__":
    main()
