"""Two fully connected layers and their sum as one kernel."""

from .device import GpuInfo, Hints, Vendor
from .weights import WeightStorage


def fc_fc_add_work_group(gpu: GpuInfo) -> tuple[int, int, int]:
    if gpu.vendor == Vendor.ADRENO:
        return 16 if gpu.adreno_generation == 3 else 32, 4, 1
    return 8 if gpu.vendor in (Vendor.INTEL, Vendor.NVIDIA, Vendor.POWERVR) else 16, 4, 1


def fc_fc_add_weight_storage(gpu: GpuInfo, *, quantized: bool = False) -> WeightStorage:
    in_buffer = not quantized and gpu.vendor in (Vendor.ADRENO, Vendor.AMD, Vendor.MALI)
    return WeightStorage.BUFFER if in_buffer else WeightStorage.TEXTURE


def fc_fc_add_fuses(gpu: GpuInfo, hints: Hints | None = None) -> bool:
    """Whether the pattern is looked for in a graph at all."""
    return not (hints and hints.no_special_kernels) and gpu.vendor in (Vendor.INTEL, Vendor.NVIDIA, Vendor.AMD)
