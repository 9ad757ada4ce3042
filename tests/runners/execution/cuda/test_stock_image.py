"""`make test-gpu` and `make bench-gpu` start on a stock CUDA image with a few more wheels."""

import subprocess
import sys

from support.processes import ROOT

LACKING = [
    "cryptography",
    "obstore",
    "opentelemetry.exporter",
    "pikepdf",
    "platformdirs",
    "pybase64",
    "pypdfium2",
    "ray",
    "valkey",
    "webencodings",
    "websockets",
]
SERVE = f"""
import sys
sys.modules.update(dict.fromkeys({LACKING}))
sys.path.append("tests")
import triptych.services.cli.main
from support.cluster import local_cluster, question
from support.tiny import picture
with local_cluster(sys.argv[1]) as cluster:
    print(cluster.generate(question(picture(1), "What", max_tokens=2)).usage.completion_tokens)
"""


def test_a_cluster_answers_without_the_packages_that_such_an_image_lacks(vision_model):
    command = [sys.executable, "-c", SERVE, vision_model]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "2\n"
