"""Softmax over channels."""

from .device import GpuInfo, Vendor
from .weights import slices


def softmax_is_cooperative(gpu: GpuInfo, *, batch: int = 1, height: int = 1, width: int = 1, channels: int) -> bool:
    """Whether a work group shares each row. Otherwise a row has one thread."""
    return height * width <= min(256, channels)


def softmax_work_group(
    gpu: GpuInfo, *, batch: int = 1, height: int = 1, width: int = 1, channels: int
) -> tuple[int, int, int]:
    size = 512 if gpu.adreno_generation == 7 else 1024 if gpu.vendor == Vendor.MALI else 128
    while size > 1 and (size >= 2 * slices(channels) or size >= gpu.max_work_group_size):
        size //= 2
    return size, 1, 1
