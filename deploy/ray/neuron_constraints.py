"""Prints pip constraints for installing Triptych beside the Neuron SDK.

Run it with the SDK's Python, and give it the lock's path. The SDK works only with the packages that
it came with, so the lock decides only those that it lacks, and Ray, which must match on all nodes.
"""

import re
import sys
from importlib.metadata import distributions, version
from pathlib import Path


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


if __name__ == "__main__":
    from_sdk = {normalized(package.name) for package in distributions()} - {"ray"}
    for line in Path(sys.argv[1]).read_text().splitlines():
        if normalized(line.partition("==")[0]) not in from_sdk:
            print(line)
    # pip may raise the SDK's other packages to our minimum versions, but never these.
    for name in ("torch", "transformers"):
        print(f"{name}=={version(name)}")
