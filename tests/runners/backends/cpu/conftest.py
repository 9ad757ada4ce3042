import pytest

from triptych.runners.backends.cpu.build import compile_library, library_path
from triptych.runners.backends.cpu.kernels import NativeKernels
from triptych.runners.backends.cpu.library import FOLDER, usable_variants
from triptych.runners.backends.torch import TORCH

NATIVE = [variant for variant in usable_variants() if variant != TORCH]
# AVX-512's tile shapes and packing, with other instructions in place of its own: once with the
# bfloat16 product and 32-bit sums of bytes, and once with the 16-bit sums that it has without VNNI.
EMULATED = {"16-lanes": ""} | ({"16-lanes-short-sums": "-mavx2"} if "avx2" in NATIVE else {})
if "amx" not in NATIVE:
    EMULATED["16-lanes-tiles"] = "-DAMX"
SLOW_TO_COMPILE = [pytest.param(name, marks=pytest.mark.slow) for name in EMULATED]


@pytest.fixture(scope="session", params=[*NATIVE, *SLOW_TO_COMPILE])
def open_native(request, tmp_path_factory):
    path = library_path(FOLDER, request.param)
    if request.param in EMULATED:
        path = tmp_path_factory.mktemp("kernels") / "emulated.so"
        assert compile_library(f"-DLANES=16 -DEMULATE -Og {EMULATED[request.param]}", path)
    return lambda precision="float32", threads=3, for_tower=False: NativeKernels(
        request.param, path, threads, precision, for_tower
    )
