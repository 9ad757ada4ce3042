"""The GPUs that can be planned for unseen, with the figures of NVIDIA's data sheets."""

from dataclasses import dataclass

from triptych.runners.interface.errors import SetupError


@dataclass(frozen=True)
class GpuSheet:
    """One GPU's published figures. docs/reference/planning.md names each data sheet."""

    name: str
    memory_gb: int  # Read as decimal, which is never more than the driver shows.
    memory_gb_per_second: int
    teraflops: int  # Of dense 16-bit products. Most sheets print twice this, "with sparsity".
    link_gb_per_second: int  # To its host's other GPUs, by NVLink or PCIe, both ways together.

    @property
    def memory_bytes(self) -> int:
        return self.memory_gb * 10**9


GPUS = {
    sheet.name: sheet
    for sheet in (
        GpuSheet("l4", 24, 300, 121, 64),
        GpuSheet("l40s", 48, 864, 362, 64),
        GpuSheet("a100-40gb", 40, 1555, 312, 600),
        GpuSheet("a100-80gb", 80, 2039, 312, 600),
        GpuSheet("h100", 80, 3350, 989, 900),
        GpuSheet("h200", 141, 4800, 989, 900),
        GpuSheet("b200", 180, 7700, 2250, 1800),
    )
}


def find_gpu(name: str) -> GpuSheet:
    if name.lower() not in GPUS:
        raise SetupError(f"--gpu: {name!r} is not one of {', '.join(GPUS)}")
    return GPUS[name.lower()]
