"""Compiles the native kernels, one library for each instruction set.

The build hook runs this file on its own, so it imports only the standard library.
"""

import os
import platform
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"

# Contraction is off so that the source alone decides where a result is rounded.
COMMON = "-std=c++17 -O2 -fPIC -shared -pthread -fvisibility=hidden -ffp-contract=off -Wno-psabi"
AVX512 = "-DLANES=16 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl"
# Each kind of processor's variants, best first.
X86 = {
    "amx": f"{AVX512} -mavx512vnni -mavx512bf16 -DAMX",
    "avx512-bf16": f"{AVX512} -mavx512vnni -mavx512bf16",
    "avx512-vnni": f"{AVX512} -mavx512vnni",
    "avx512": AVX512,
    "avx2": "-DLANES=8 -mavx2 -mfma -mf16c",
}
ARM = {
    "neon-bf16": "-DLANES=4 -march=armv8.2-a+dotprod+bf16",
    "neon-dotprod": "-DLANES=4 -march=armv8.2-a+dotprod",
}
BY_MACHINE = {"x86_64": X86, "AMD64": X86, "aarch64": ARM}
VARIANTS = BY_MACHINE.get(platform.machine(), {}) | {"portable": "-DLANES=4"}


def library_path(folder: Path, variant: str) -> Path:
    return folder / f"libtriptych-{variant}.so"


def compile_library(flags: str, target: Path) -> bool:
    """Compiles one variant and returns whether that worked. A failure is explained on stderr."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    partial = target.with_suffix(".partial")  # A running server may have the old file mapped.
    arguments = [*COMMON.split(), *flags.split(), str(SOURCES / "api.cpp"), "-o", str(partial)]
    try:
        subprocess.run([*compiler, *arguments], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"warning: {target.name} was not built: {error}", file=sys.stderr)
        target.unlink(missing_ok=True)
        return False
    partial.replace(target)
    return True


def build(folder: Path) -> list[Path]:
    """Builds every variant that the compiler can. With none, the torch path serves."""
    targets = [library_path(folder, variant) for variant in VARIANTS]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        built = list(threads.map(compile_library, VARIANTS.values(), targets))
    return [target for target, worked in zip(targets, built, strict=True) if worked]


if __name__ == "__main__":
    build(SOURCES.parent)
