"""Rows of the breadth benchmark run at a tiny scale. Their times mean nothing here."""

from dataclasses import replace

import pytest

from benchmarks.breadth import models, workloads
from benchmarks.breadth.checkpoints import RandomModel
from benchmarks.breadth.ours import Triptych
from benchmarks.breadth.report import OURS, READS, Report
from benchmarks.breadth.rows import ROWS
from benchmarks.breadth.transformers_peer import Transformers
from support.architectures import TEXT

VOCABULARY = 1024
PROMPT_TOKENS = 40


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Has the plain row and an FP8 one, by Triptych and by transformers."""
    monkeypatch.setattr(workloads, "MOST_REPEATS", 1)
    traits = models.TINYLLAMA.traits | TEXT | {"vocab_size": VOCABULARY}
    architecture = replace(models.TINYLLAMA, traits=traits)
    report = Report(tmp_path / "breadth.json", ROWS, "float32")
    report.peaks |= {"float32": 1e6, READS: 1e6}
    for name in ("llama", "fp8"):
        folder = RandomModel(architecture, ROWS[name].model.quantization).folder(tmp_path)
        job = replace(ROWS[name].job, folder=str(folder), prompt_tokens=PROMPT_TOKENS, profile=True)
        report.add(name, OURS, workloads.measure(Triptych, job))
        report.add(name, "transformers", workloads.measure(Transformers, job))
    return Report(tmp_path / "breadth.json", ROWS, "float32")


def test_a_packed_row_stands_beside_the_plain_one_and_the_limit_of_its_real_work(report):
    plain = report.cell("llama", "prefill")
    packed = report.cell("fp8", "prefill")
    assert packed.over_unpacked == pytest.approx(plain.seconds / packed.seconds)
    assert packed.over_peer == pytest.approx(plain.over_peer * packed.over_unpacked)
    assert "fp8, transformers: UnsupportedError" in report.findings()
    assert "| FP8, by block |  | " in report.table()
    assert f"attention 4/2 x 12, {PROMPT_TOKENS} rows" in report.profile("llama")

    # Each row goes through all of both layers, and only the last through the LM head.
    hidden = TEXT["hidden_size"]
    weights = 3 * hidden * (hidden + TEXT["intermediate_size"])
    attended = PROMPT_TOKENS * (PROMPT_TOKENS + 1) // 2
    flops = 2 * (2 * PROMPT_TOKENS * weights + 4 * attended * hidden) + 2 * VOCABULARY * hidden
    report.peaks[READS] = float("inf")
    cell = report.cell("llama", "prefill")
    assert cell.of_limit * cell.seconds * 1e15 == pytest.approx(flops)
