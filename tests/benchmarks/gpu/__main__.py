"""Runs one part of the GPU benchmark, and writes gpu-PART.json to $OUT, or else to this folder."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks.gpu.parts import PARTS, run_part
from benchmarks.gpu.scale import Scale

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=PARTS)
report = run_part(parser.parse_args().part, Scale(), Path(os.environ.get("OUT", ".")))
sys.exit(report.failed)
