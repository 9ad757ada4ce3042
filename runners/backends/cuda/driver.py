"""Finds this host's GPUs, and says why an interpreter cannot use them.

It asks NVIDIA's driver and imports no torch. So a host without a GPU loses no time, and a torch
that was built without CUDA hides no GPU. The driver obeys CUDA_VISIBLE_DEVICES.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from ctypes import byref
from dataclasses import dataclass

from triptych.runners.interface.errors import SetupError

LIBRARY = "libcuda.so.1"
NO_GPU_RESULTS = (34, 100)  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE.
CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
MIN_CAPABILITY = (8, 0)  # For our own kernels.
PROBE_SECONDS = 60

# Run by the interpreter in question. Triton looks for Python.h in the same way.
PROBE = """
import importlib.util, json, os, runpy, sysconfig
torch = importlib.util.find_spec("torch")
build = runpy.run_path(os.path.join(os.path.dirname(torch.origin), "version.py")) if torch else {}
scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
header = os.path.join(sysconfig.get_paths(scheme)["include"], "Python.h")
print(json.dumps({
    "torch": build.get("__version__"),
    "cuda": build.get("cuda"),
    "has_triton": bool(importlib.util.find_spec("triton")),
    "missing_header": None if os.path.exists(header) else header,
}))
"""


@dataclass(frozen=True)
class GpuInfo:
    handle: int
    name: str
    capability: tuple[int, int]


class Driver:
    """NVIDIA's driver, on a host where it has a GPU. Its methods raise SetupError."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._call("cuInit", 0)
        version = self._integer("cuDriverGetVersion")
        self.cuda_version = (version // 1000, version % 1000 // 10)  # The newest that it runs.
        self.gpus = [self._describe(index) for index in range(self._integer("cuDeviceGetCount"))]

    def __str__(self) -> str:
        names = " and ".join(dict.fromkeys(gpu.name for gpu in self.gpus))
        return f"{len(self.gpus)} x {names}"

    def free_bytes(self, gpu: GpuInfo, fraction: float = 1) -> int:
        """The memory that a new process would find, up to a fraction of the GPU's whole.

        Asking takes a context for a moment.
        """
        context = ctypes.c_void_p()
        free = ctypes.c_size_t()
        total = ctypes.c_size_t()
        self._call("cuDevicePrimaryCtxRetain", byref(context), gpu.handle)
        try:
            self._call("cuCtxPushCurrent_v2", context)
            self._call("cuMemGetInfo_v2", byref(free), byref(total))
            self._call("cuCtxPopCurrent_v2", byref(ctypes.c_void_p()))
        finally:
            self._call("cuDevicePrimaryCtxRelease_v2", gpu.handle)
        return min(free.value, int(fraction * total.value))

    def capability_fault(self, least: tuple[int, int] = MIN_CAPABILITY) -> str | None:
        for gpu in self.gpus:
            if gpu.capability < least:
                has = f"has compute capability {_dotted(gpu.capability)}"
                return f"the {gpu.name} {has}, and {_dotted(least)} is needed"
        return None

    def software_fault(self, python: str = sys.executable) -> str | None:
        """What keeps an interpreter's torch and Triton from using the GPUs, if anything."""
        try:
            command = [python, "-P", "-c", PROBE]
            reply = subprocess.run(command, capture_output=True, check=True, timeout=PROBE_SECONDS)
            found = json.loads(reply.stdout.splitlines()[-1])
        except OSError as error:
            return f"cannot run {python}: {error.strerror}"
        except (subprocess.SubprocessError, ValueError, IndexError):
            return f"{python} does not answer as Python 3.11 or later does"
        if not found["torch"]:
            return f"{python} has no torch"
        torch = f"torch {found['torch']} of {python}"
        if not found["cuda"]:
            return f"{torch} was built without CUDA; install a CUDA build"
        # A driver runs any minor version of its own major one.
        major = self.cuda_version[0]
        if int(found["cuda"].partition(".")[0]) > major:
            return (
                f"the NVIDIA driver is too old: it runs CUDA {_dotted(self.cuda_version)}, and "
                f"{torch} needs {found['cuda']}; update it, or install a torch for CUDA {major}"
            )
        if not found["has_triton"]:
            return f"{python} has no Triton; install the version that its torch asks for"
        if found["missing_header"]:
            cause = f"Triton needs Python's headers, and there is no {found['missing_header']}"
            return f"{cause}; install that Python's -dev or -devel package"
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            return "Triton needs a C compiler; install gcc, or name one in CC"
        return None

    def _describe(self, index: int) -> GpuInfo:
        handle = self._integer("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), handle)
        major, minor = (
            self._integer("cuDeviceGetAttribute", attribute, handle)
            for attribute in CAPABILITY_ATTRIBUTES
        )
        return GpuInfo(handle, name.value.decode(errors="replace"), (major, minor))

    def _integer(self, function: str, *arguments: int) -> int:
        """Calls a function that writes an int through its first argument."""
        value = ctypes.c_int()
        self._call(function, byref(value), *arguments)
        return value.value

    def _call(self, function: str, *arguments: object) -> None:
        result = getattr(self._library, function)(*arguments)
        if result:
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(result, byref(text))
            cause = text.value.decode(errors="replace") if text.value else f"error {result}"
            raise SetupError(f"the NVIDIA driver fails in {function}: {cause}")


def open_driver() -> Driver | None:
    """Returns None if this process sees no GPU. Raises SetupError if the driver is broken."""
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError:
        return None
    if library.cuInit(0) in NO_GPU_RESULTS:
        return None
    driver = Driver(library)
    return driver if driver.gpus else None


def _dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
