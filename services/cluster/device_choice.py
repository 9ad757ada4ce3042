"""Decides what `device: auto` means on this host, for one model."""

from collections.abc import Callable
from dataclasses import dataclass

from triptych.runners.backends.cuda.driver import MIN_CAPABILITY, Driver, open_driver
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.precision import INTEGERS, Precision
from triptych.services.config.schema import ClusterConfig, ModelConfig
from triptych.services.config.topology import Device, Engine, Pool, Role
from triptych.services.vllm.process import find_interpreter, interpreter_path

VLLM_MIN_CAPABILITY = (7, 5)  # The oldest that vLLM's wheels are built for. It has no bfloat16.

Say = Callable[[str], object]  # Prints a line for the user.


@dataclass(frozen=True)
class GpuFaults:
    """Why each part of a model cannot run on this host's GPUs. None means that it can.

    They differ only with vLLM, which has a torch of its own.
    """

    encoder: str | None
    lm: str | None

    def of(self, pool: Pool) -> str | None:
        if pool.role is Role.ENCODER:
            return self.encoder
        return self.lm or (self.encoder if pool.with_encoder else None)


def find_driver(say: Say) -> Driver | None:
    """The driver for `auto`, under which a broken one is no reason to stop."""
    try:
        return open_driver()
    except SetupError as error:
        say(f"warning: using the CPU, since {error}")
        return None


def own_fault(driver: Driver) -> str | None:
    """Why our own runners cannot use the GPUs, if they cannot."""
    return driver.capability_fault() or driver.software_fault()


def gpu_faults(driver: Driver, model: ModelConfig) -> GpuFaults:
    if model.precision in INTEGERS:
        fault = f"a GPU cannot compute in {model.precision}"
        return GpuFaults(fault, fault)
    own = own_fault(driver)
    if model.engine is not Engine.VLLM:
        return GpuFaults(own, own)
    python = interpreter_path(_engine_python(model))
    lm = driver.capability_fault(VLLM_MIN_CAPABILITY) or driver.software_fault(python)
    return GpuFaults(own, lm)


def check_interpreters(config: ClusterConfig) -> None:
    """Raises SetupError if a model runs on vLLM, and this host lacks the supported version."""
    for model in config.models:
        if model.engine is Engine.VLLM:
            find_interpreter(_engine_python(model))


def _engine_python(model: ModelConfig) -> str | None:
    named = (pool.engine_python for pool in model.pools.values())
    return next(filter(None, named), model.engine_python)


def with_gpu_precision(model: ModelConfig, driver: Driver) -> ModelConfig:
    """Resolves the precision `auto` for a model that runs on these GPUs."""
    if model.precision is not Precision.AUTO:
        return model
    has_bfloat16 = all(gpu.capability >= MIN_CAPABILITY for gpu in driver.gpus)
    precision = Precision.BFLOAT16 if has_bfloat16 else Precision.FLOAT16
    return model.model_copy(update={"precision": precision})


def choose_device(model: ModelConfig, pool: Pool, say: Say) -> tuple[ModelConfig, Device]:
    """Resolves the device of a pool that runs here by itself, and with it the model's precision.

    All roles take the same precision, so that the services on like hosts agree.
    """
    if pool.device is not Device.AUTO:
        return model, pool.device
    driver = find_driver(say) if pool.role is not Role.STORE else None
    if not driver:
        return model, Device.CPU
    faults = gpu_faults(driver, model)
    if not faults.lm or not faults.encoder:
        model = with_gpu_precision(model, driver)
    if not pool.role.runs_model:
        return model, Device.CPU
    fault = faults.of(pool)
    if fault:
        say(f"warning: using the CPU, and not this host's {driver}: {fault}")
    return model, Device.CPU if fault else Device.GPU
