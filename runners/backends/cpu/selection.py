"""Picks the kernels that a runner computes with."""

import logging

import torch

from triptych.runners.backends.cpu.build import library_path
from triptych.runners.backends.cpu.kernels import NativeKernels
from triptych.runners.backends.cpu.library import AMX, FOLDER, chosen_variant, towers_use_onednn
from triptych.runners.backends.cpu.onednn import OneDnnKernels
from triptych.runners.backends.interface import Kernels
from triptych.runners.backends.torch import TORCH
from triptych.runners.backends.torch.eager import EagerKernels
from triptych.runners.interface.precision import FLOAT32_STATE, Precision

log = logging.getLogger(__name__)


def open_cpu_kernels(threads: int, precision: str, for_tower: bool = False) -> Kernels:
    variant = chosen_variant()
    if variant == TORCH:
        log.warning("Computing in plain torch, several times slower than the native kernels.")
        return EagerKernels(threads)
    # Beside the native kernels torch only moves data, and its idle threads would spin on our cores.
    torch.set_num_threads(1)
    return NativeKernels(variant, library_path(FOLDER, variant), threads, precision, for_tower)


def open_tower_kernels(threads: int, precision: str) -> Kernels:
    """A tower is bound by arithmetic, not by its weights' bytes, so it takes the fastest products.

    In either integer precision those are int8's, or on AMX bfloat16's, which need no scales.
    """
    if precision not in FLOAT32_STATE and towers_use_onednn():
        return OneDnnKernels(threads)
    if precision in (Precision.INT8, Precision.INT4):
        precision = Precision.BFLOAT16 if chosen_variant() == AMX else Precision.INT8
    return open_cpu_kernels(threads, precision, for_tower=True)
