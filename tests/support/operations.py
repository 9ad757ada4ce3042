"""Cases of each operation, for any implementation of Kernels. Results are on the host."""

from triptych.runners.backends.interface import Activation, Heads, Scale
from triptych.runners.backends.sample_operations import SampleOperations
from triptych.runners.interface.request import AttentionWindow
from triptych.runners.loading.quantized_weight import QuantFormat

INT4, INT8, FP8 = QuantFormat

CASES = {
    "linear": ("linear", 3),
    "layer norm and gelu": ("linear", 3, None, Activation.GELU, True),
    "swiglu": ("linear", 3, None, Activation.SWIGLU),
    "geglu": ("linear", 3, None, Activation.GEGLU),
    "int4": ("linear", 1, (INT4, 32)),
    "int4 reordered, with swiglu": ("linear", 19, (INT4, -17), Activation.SWIGLU),
    "int8": ("linear", 17, (INT8, -17)),
    "fp8": ("linear", 5, (FP8, -17)),
    "scale": ("normalize_and_scale",),
    "adapters": ("adapters",),
    "attention": ("attention", Heads(3, 1, 128)),
    "attention without a mask": ("attention", Heads(2, 2, 20), None, False),
    "windowed attention": ("attention", Heads(2, 1, 32), AttentionWindow(20), True, True),
    "chunked attention": ("attention", Heads(2, 1, 32), AttentionWindow(32, chunked=True)),
    "moe": ("fused_moe",),
    "scaled moe with geglu": ("fused_moe", None, Activation.GEGLU_TANH),
    "moe fp8": ("fused_moe", (FP8, -10)),
    "delta": ("delta",),
    "chunked delta": ("delta", (1, 2, 12, 20), 270),
}


class Operations(SampleOperations):
    """Adds the operations that a GPU's self-check does not run."""

    def normalize_and_scale(self):
        x, gate, out = (self._buffer(3, 50) for _ in range(3))
        program = self._kernels.program()
        program.normalize(x, self._norm(50), out)
        program.scale(out, Scale(0.5, gate, sigmoid=True), out, x)
        program.scale(out, Scale(2.0, self._buffer(3, 1), softcap=1.5), out)
        program.run(3)
        return out


def run(name, kernels, capture=None):
    operation, *arguments = CASES[name]
    return getattr(Operations(kernels, capture), operation)(*arguments).float().cpu()
