import json
from xml.etree import ElementTree

import pytest

from support.processes import free_ports, triptych
from triptych.runners.backends.cpu.library import usable_variants
from triptych.services.bench.chart import TITLES


def test_bench_reports_every_figure_as_table_json_and_chart(cluster, tmp_path):
    report, chart = tmp_path / "report.json", tmp_path / "chart.svg"
    load = ("--url", f"{cluster.url}/v1", "--rate", 50, "--requests", 10, "--answer-tokens", 8)
    lenient = ("--slo-ttft", 1000, "--slo-itl", 1000)
    before = cluster.metric("encoded_units_total")
    result = triptych(
        "bench", *load, *lenient, "--json", report, "--label", "a <b> & c", "--seed", 1
    )
    assert result.returncode == 0, result.stderr
    figures = json.loads(report.read_text())["figures"]
    assert figures.keys() == TITLES.keys()
    assert (figures["open_within_slo_share"], figures["open_failed_count"]) == (1, 0)
    # Two photographs, a screen and its change, and two low-detail pictures in the open loop.
    assert cluster.metric("encoded_units_total") - before == 2 * 7 + 7 + 2 + 2

    strict = ("--only", "open", "--slo-ttft", 0, "--compare", report, "--chart", chart)
    [row] = [
        line for line in triptych("bench", *load, *strict).stdout.splitlines() if "SLO" in line
    ]
    assert row.split()[-2:] == ["0", "1"]
    assert "a <b> & c" in ElementTree.parse(chart).getroot().itertext()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "no OpenAI-compatible server"),
        (("--only", "speed"), "no workload 'speed'"),
        (("--compare", __file__), "not a report"),
    ],
)
def test_bench_names_what_is_wrong(flags, cause):
    [line] = triptych(
        "bench", "--address", f"127.0.0.1:{free_ports(1)[0]}", *flags
    ).stderr.splitlines()
    assert cause in line


def test_doctor_names_the_kernels_and_any_fallback(monkeypatch):
    assert f"kernels    {usable_variants()[0]} " in triptych("doctor").stdout
    monkeypatch.setenv("TRIPTYCH_KERNELS", "torch")
    assert "fallback   plain torch" in triptych("doctor").stdout
    assert "needs the native kernels" in triptych("serve", "any", "--precision", "int8").stderr
