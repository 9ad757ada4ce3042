import pytest

from triptych.runners.backends.cpu.build import compile_library, library_path
from triptych.runners.backends.cpu.kernels import NativeKernels
from triptych.runners.backends.cpu.library import FOLDER, usable_variants
from triptych.runners.backends.torch import TORCH

NATIVE = [variant for variant in usable_variants() if variant != TORCH]
# AVX-512's tile shapes and packing, with plain C++ in place of its instructions.
EMULATED = "16-lanes-emulated"


@pytest.fixture(scope="session", params=[*NATIVE, EMULATED])
def open_native(request, tmp_path_factory):
    path = library_path(FOLDER, request.param)
    if request.param == EMULATED:
        path = tmp_path_factory.mktemp("kernels") / "emulated.so"
        assert compile_library("-DLANES=16 -DEMULATE -O1", path)
    return lambda precision="float32", threads=3: NativeKernels(
        request.param, path, threads, precision
    )
