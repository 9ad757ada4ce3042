"""`triptych doctor`"""

import contextlib
import os
import platform
import re
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Annotated

import typer

from triptych.runners.backends.cpu import library
from triptych.runners.backends.cpu.build import VARIANTS, library_path
from triptych.runners.backends.cuda.driver import open_driver
from triptych.runners.backends.torch import TORCH
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.precision import INTEGERS, Precision
from triptych.services.cli.flags import device_option, refuse_beside
from triptych.services.cluster.device_choice import own_fault
from triptych.services.config.topology import Device, Engine
from triptych.services.planning.gpus import GPUS
from triptych.services.runtime.machine import available_memory, usable_cores

SAMPLER_CHECK_VOCAB = 10_000  # More tokens than the GPU's sampler holds at once.

_fit = partial(typer.Option, rich_help_panel="A cluster that is not deployed yet")


def doctor(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(help="A Hugging Face name or a folder.")] = None,
    device: Annotated[Device, device_option("gpu checks each of its kernels.")] = Device.AUTO,
    precision: Annotated[
        Precision, typer.Option(help="The type to check them, or MODEL, in.")
    ] = Precision.AUTO,
    engine: Annotated[Engine, typer.Option(help="The one to check MODEL for.")] = Engine.TRIPTYCH,
    config: Annotated[Path | None, _fit(metavar="FILE", help="Its config.")] = None,
    values: Annotated[
        list[Path] | None, _fit(metavar="FILE", help="Its values for Helm. Repeatable.")
    ] = None,
    chart: Annotated[
        Path | None, _fit(metavar="PATH", help="The Helm chart; the checkout's by default.")
    ] = None,
    model_folder: Annotated[
        Path | None, _fit(metavar="PATH", help="A copy of the pods' /models; weights are optional.")
    ] = None,
    memory: Annotated[str | None, _fit(metavar="SIZE", help="A node's, such as 32Gi.")] = None,
    disk: Annotated[str | None, _fit(metavar="SIZE", help="A node's free space.")] = None,
    gpu: Annotated[str | None, _fit(metavar="|".join(GPUS), help="The nodes' GPU.")] = None,
) -> None:
    """Describe this machine, say how MODEL would be served, or whether a cluster's pools fit."""
    if config or values:
        from triptych.services.cli import fit_report

        own = ("values", "chart", "model_folder") if config else ()
        flag = "--config" if config else "--values"
        if model:
            raise SetupError(f"a MODEL cannot be given with {flag}")
        refuse_beside(context, flag, ("device", "precision", "engine", *own))
        node = fit_report.described_node(memory, disk, gpu)
        if config:
            fit_report.check_config(config, node)
        else:
            fit_report.check_values(values or [], chart, model_folder, node)
        return
    if any(given is not None for given in (chart, model_folder, memory, disk, gpu)):
        raise SetupError("name the cluster to check, with --config FILE or --values FILE")
    if device is Device.NEURON and not model:
        raise SetupError("doctor has no checks for --device neuron, except of a MODEL")
    if engine is Engine.VLLM and device is Device.NEURON:
        raise SetupError("the vllm engine does not run on Neuron")
    if engine is Engine.VLLM and not model:
        raise SetupError("doctor has no checks for --engine vllm, except of a MODEL")
    if model:
        from triptych.services.cli.model_report import model_report

        for name, value in model_report(model, device, precision, engine):
            print(f"{name:10} {value}")
    if device is Device.GPU and engine is Engine.TRIPTYCH:
        _check_gpu(Precision.BFLOAT16 if precision is Precision.AUTO else precision)
    elif not model:
        _describe_machine()


def _check_gpu(precision: Precision) -> None:
    from triptych.runners.backends.cuda import device

    if precision in INTEGERS:
        raise SetupError(f"a GPU cannot compute in {precision}")
    gpu = device.open_gpu()
    try:
        from triptych.runners.backends.cuda.kernels import GpuKernels
        from triptych.runners.backends.cuda.self_check import report
        from triptych.runners.execution.cuda.sampler_check import check_sampler
    except ImportError as error:
        raise SetupError(f"a GPU needs Triton: {error}") from None
    packages = ("torch", "triton", "flashinfer-python", "fla-core")
    print(f"{gpu.name}, compute capability {'.'.join(map(str, gpu.capability))}, in {precision}")
    print(", ".join(map(_version, packages)))
    failed: list[str] = []
    for kernel, has_failed, verdict in report(gpu, precision):
        print(f"{kernel:23} {verdict}", flush=True)
        if has_failed:
            failed.append(kernel)
    failure = check_sampler(GpuKernels(gpu, precision), SAMPLER_CHECK_VOCAB)
    verdict = f"FAILED, so a replica samples on the host: {failure}" if failure else "ok"
    print(f"{'sampler':23} {verdict}")
    if failure:
        failed.append("sampler")
    if failed:
        raise SetupError(f"these kernels fail: {', '.join(failed)}")


def _describe_machine() -> None:
    variant = library.chosen_variant()
    usable = library.usable_variants()
    packages = ("triptych", "torch", "transformers", "ray", "grpcio", "triton")
    gpus, takes_gpus = _gpus()
    rows = {
        "processor": f"{_processor()} ({platform.machine()})",
        "cores": f"{usable_cores()} usable of {os.cpu_count()}, by affinity and cgroup quota",
        "memory": f"{available_memory() / 2**30:.1f} GiB available",
        "kernels": f"{variant} (this machine runs {', '.join(usable)})",
        "towers": "oneDNN, outside float32" if library.towers_use_onednn() else "the same kernels",
        "devices": _accelerators(gpus),
        "precision": f"auto means {library.resolve_precision(Precision.AUTO, takes_gpus)}",
        "software": ", ".join([f"Python {platform.python_version()}", *map(_version, packages)]),
    }
    for name, value in rows.items():
        print(f"{name:10} {value}")
    for fallback in _fallbacks(variant, usable) or ["none"]:
        print(f"{'fallback':10} {fallback}")


def _fallbacks(variant: str, usable: list[str]) -> list[str]:
    missing = [name for name in VARIANTS if not library_path(library.FOLDER, name).exists()]
    huge_pages = _text("/sys/kernel/mm/transparent_hugepage/enabled")
    checks = {
        "plain torch serves, which is several times slower, and in float32 only": variant == TORCH,
        f"TRIPTYCH_KERNELS chose {variant} over {usable[0]}": variant != usable[0],
        f"not built: {', '.join(missing)}; reinstall with a current C++ compiler": bool(missing),
        "transparent huge pages are off, so weights lie in small pages": "[never]" in huge_pages,
    }
    return [message for message, applies in checks.items() if applies]


def _gpus() -> tuple[str | None, bool]:
    """Describes this host's GPUs, if it has any, and says whether the device `auto` takes them."""
    try:
        driver = open_driver()
    except SetupError as error:
        return f"a GPU that cannot be used: {error}", False
    if not driver:
        return None, False
    fault = own_fault(driver)
    if fault:
        return f"{driver}, which our own engine cannot use: {fault}", False
    return f"{driver}, which --device auto takes; --device gpu checks its kernels", True


def _accelerators(gpus: str | None) -> str:
    found = [] if gpus is None else [gpus]
    if count := len(list(Path("/dev").glob("neuron[0-9]*"))):
        found.append(f"{count} Neuron devices, with {_version('neuronx-distributed-inference')}")
    return "; ".join(found) or "no GPU or Neuron device"


def _processor() -> str:
    found = re.search(r"^model name\s*: (.*)", _text("/proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else platform.processor() or "unknown"


def _version(package: str) -> str:
    with contextlib.suppress(PackageNotFoundError):
        return f"{package} {version(package)}"
    return f"no {package}"


def _text(path: str) -> str:
    return Path(path).read_text() if Path(path).exists() else ""
