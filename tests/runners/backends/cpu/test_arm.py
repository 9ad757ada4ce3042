"""The Arm variants under qemu-user, against the portable code that other tests hold to torch."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from triptych.runners.backends.cpu.build import ARM, COMMON, SOURCES

CROSS, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not all(map(shutil.which, (CROSS, QEMU))), reason="needs a cross compiler"),
]


def build(compiler, flags, target):
    source, common = Path(__file__).with_name("results.cpp"), COMMON.replace("-shared", "-static")
    arguments = [*common.split(), *flags.split(), f"-I{SOURCES}", source, "-o", target]
    subprocess.run([compiler, *arguments], check=True)
    return target


def results(*command):
    return np.frombuffer(subprocess.run(command, check=True, capture_output=True).stdout, "f4")


@pytest.mark.parametrize(
    ("variant", "processor", "lacking", "instructions"),
    [
        ("neon-dotprod", "neoverse-n1", "cortex-a72", ["sdot", "tbl"]),
        ("neon-bf16", "max", "neoverse-n1", ["sdot", "tbl", "bfdot"]),
    ],
)
def test_a_variant_gives_the_portable_results(tmp_path, variant, processor, lacking, instructions):
    host_flags = "-DLANES=4 -Og" + " -DEMULATE" * ("bfdot" in instructions)
    expected = results(build("c++", host_flags, tmp_path / "host"), "portable")
    program = build(CROSS, ARM[variant], tmp_path / "arm")
    found = results(QEMU, "-cpu", processor, program, variant)
    assert np.abs(expected).mean() > 0.1
    # A last bit can tip the rounding of an attention weight to bfloat16.
    np.testing.assert_allclose(found, expected, atol=2e-3)
    assert np.abs(found - expected).mean() < 1e-5
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", program], text=True)
    assert all(f"\t{instruction}\t" in listing for instruction in instructions)
    assert subprocess.run([QEMU, "-cpu", lacking, program, variant], check=False).returncode == 2
