"""The project installed outside its checkout. Dependencies come from this environment."""

import os
import site
import subprocess
import sys
import venv

import pytest

from support.cluster import question, tokens_of
from support.processes import ROOT, served
from support.tiny import picture
from triptych.runners.backends.cpu.library import usable_variants


@pytest.mark.parametrize(
    "source",
    [
        "wheel without a compiler",
        *(pytest.param(source, marks=pytest.mark.slow) for source in ("wheel", "git")),
    ],
)
def test_an_installed_copy_answers(tmp_path, vision_model, reference, source):
    compiles = "without" not in source
    target = f"git+file://{ROOT}"
    if source != "git":  # By way of the sdist, which must therefore be complete.
        build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
        subprocess.run(build, check=True, env=os.environ | ({} if compiles else {"CXX": "absent"}))
        [target] = tmp_path.glob("*.whl")
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-index"]
    subprocess.run([python, "-m", "pip", "install", *options, target], check=True, cwd=tmp_path)
    assert (packages / "triptych/services/bench/rocket.jpg").exists()

    command = python.with_name("triptych")
    with served(vision_model, "--no-ray", command=command, cwd=tmp_path) as cluster:
        kernels = {replica.kernels for replica in cluster.status().replicas if replica.parts}
        assert kernels == {usable_variants()[0] if compiles else "torch"}
        assert ("plain torch" in cluster.process.output()) == (not compiles)
        _, expected, _ = reference.greedy([("user", [picture(0)])], 5)
        assert tokens_of(cluster.generate(question(picture(0), max_tokens=5))) == expected
