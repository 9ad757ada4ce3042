"""Finds and loads the best native library for this processor. Imports no torch."""

import ctypes
import functools
import os
from pathlib import Path

from triptych.runners.backends.cpu.build import VARIANTS, library_path
from triptych.runners.backends.torch import TORCH
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.precision import Precision

FOLDER = Path(__file__).parent
L2_CACHE = Path("/sys/devices/system/cpu/cpu0/cache/index2")
DEFAULT_L2_BYTES = 512 << 10
AMX = "amx"
ONEDNN = "onednn"
NATIVE_ONLY = (Precision.BFLOAT16, Precision.INT8, Precision.INT4)


def open_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    pointer = ctypes.c_void_p
    integer = ctypes.c_int
    library.tp_pool_new.restype = library.tp_program_new.restype = pointer
    library.tp_pool_free.argtypes = library.tp_program_free.argtypes = [pointer]
    library.tp_pack_integers.argtypes = [integer, pointer, pointer, integer, integer, pointer]
    library.tp_run.argtypes = [pointer, integer, integer, pointer, integer, pointer, pointer]
    library.tp_discard.argtypes = [pointer, pointer]
    library.tp_sample.argtypes = [pointer, integer, integer, pointer]
    return library


@functools.cache
def usable_variants() -> list[str]:
    """The variants that were built and that run here, best first. The last is always torch."""
    try:
        probe = open_library(library_path(FOLDER, "portable"))
    except OSError:
        return [TORCH]
    built = [name for name in VARIANTS if library_path(FOLDER, name).exists()]
    return [*(name for name in built if probe.tp_supports(name.encode())), TORCH]


def chosen_variant() -> str:
    usable = usable_variants()
    name = os.environ.get("TRIPTYCH_KERNELS") or usable[0]
    if name not in usable:
        raise SetupError(f"TRIPTYCH_KERNELS is {name!r}; this machine runs {', '.join(usable)}")
    return name


def towers_use_onednn() -> bool:
    """Whether towers use oneDNN outside float32, as where AMX is but our variant was not built."""
    if (forced := os.environ.get("TRIPTYCH_TOWER_KERNELS")) in (ONEDNN, "native"):
        return forced == ONEDNN
    if forced:
        raise SetupError(f"TRIPTYCH_TOWER_KERNELS is {forced!r}, not {ONEDNN} or native")
    variant = chosen_variant()
    if variant == TORCH or AMX in usable_variants():
        return False
    return bool(open_library(library_path(FOLDER, variant)).tp_supports(AMX.encode()))


def l2_bytes() -> int:
    """One hardware thread's share of its second-level cache, which sizes the kernels' blocks."""
    try:
        kilobytes = int((L2_CACHE / "size").read_text().removesuffix("K\n"))
        sharers = int((L2_CACHE / "shared_cpu_map").read_text().replace(",", ""), 16).bit_count()
    except (OSError, ValueError):
        return DEFAULT_L2_BYTES
    return (kilobytes << 10) // max(1, sharers)


def resolve_precision(precision: Precision, accelerated: bool = False) -> Precision:
    """Checks a precision, and resolves AUTO for this processor or for an accelerator."""
    if accelerated:
        return Precision.BFLOAT16 if precision is Precision.AUTO else precision
    variant = chosen_variant()
    if variant == TORCH and precision in NATIVE_ONLY:
        raise SetupError(f"--precision {precision} needs the native kernels; see `triptych doctor`")
    if precision is not Precision.AUTO:
        return precision
    if variant == TORCH:
        return Precision.FLOAT32
    library = open_library(library_path(FOLDER, variant))
    if library.tp_bfloat16_pays() or towers_use_onednn():
        return Precision.BFLOAT16
    return Precision.INT16 if library.tp_int16_pays() else Precision.FLOAT32
