"""Which kernel runs a convolution. Each selector takes the fields of a `ConvolutionProblem` as keywords."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from .device import GpuInfo, Hints, Vendor
from .weights import slices

PRECISIONS = "f32", "f32_f16", "f16"
_BARRED_ADRENO_DRIVER = "OpenCL 2.0 QUALCOMM build: commit #7ff4f54 changeid #I4460aa6217 Date: 12/30/18"


class ConvolutionKernel(StrEnum):
    GENERIC = "conv_generic"
    CONSTANTS = "conv_constants"
    SIMD = "conv_metal_simd"
    WINOGRAD = "winograd"


@dataclass(frozen=True, kw_only=True)
class ConvolutionProblem:
    """Height and width are the output's, and channels are totals over all groups."""

    batch: int = 1
    height: int
    width: int
    in_channels: int
    out_channels: int
    kernel: Sequence[int] = (1, 1)
    stride: Sequence[int] = (1, 1)
    dilation: Sequence[int] = (1, 1)
    padding: Sequence[int] = (0, 0, 0, 0)  # top, bottom, left, right
    groups: int = 1
    precision: str = "f32"

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision is {self.precision!r}; it must be one of {', '.join(PRECISIONS)}")

    @property
    def in_slices(self) -> int:
        return slices(self.in_channels // self.groups)

    @property
    def out_slices(self) -> int:
        return slices(self.out_channels)

    @property
    def pixels(self) -> int:
        return self.batch * self.height * self.width

    @property
    def is_pointwise(self) -> bool:
        return {*self.kernel, *self.stride, *self.dilation} == {1} and not any(self.padding)

    @property
    def suits_winograd(self) -> bool:
        return {*self.kernel} == {3} and {*self.stride, *self.dilation, self.groups} == {1}

    @property
    def constant_bytes(self) -> int:
        """Of the smaller of the two packings."""
        vectors = min(self.in_channels * self.out_slices, self.out_channels * self.in_slices)
        return 4 * vectors * self.kernel[0] * self.kernel[1] * (4 if self.precision == "f32" else 2)


def choose_convolution(gpu: GpuInfo, hints: Hints | None = None, **problem: Any) -> ConvolutionKernel:
    """The whole order of choice for constant weights: Winograd first, then `select_convolution`."""
    if not (hints and hints.no_winograd) and winograd_recommended(gpu, **problem):
        return ConvolutionKernel.WINOGRAD
    return select_convolution(gpu, **problem)


def select_convolution(gpu: GpuInfo, **problem: Any) -> ConvolutionKernel:
    p = ConvolutionProblem(**problem)
    if gpu.vendor == Vendor.APPLE and _suits_simd(gpu, p):
        return ConvolutionKernel.SIMD
    if gpu.vendor in (Vendor.ADRENO, Vendor.NVIDIA, Vendor.UNKNOWN) and _suits_constants(gpu, p):
        return ConvolutionKernel.CONSTANTS
    return ConvolutionKernel.GENERIC


def select_convolution_for_winograd(gpu: GpuInfo, **problem: Any) -> ConvolutionKernel:
    """For its middle stage. This and the next two are the generic kernel on every device."""
    return ConvolutionKernel.GENERIC


def select_convolution_with_dynamic_weights(gpu: GpuInfo, **problem: Any) -> ConvolutionKernel:
    return ConvolutionKernel.GENERIC


def select_convolution_for_batched_matmul(gpu: GpuInfo, **problem: Any) -> ConvolutionKernel:
    return ConvolutionKernel.GENERIC


def winograd_recommended(gpu: GpuInfo, **problem: Any) -> bool:
    p = ConvolutionProblem(**problem)
    least = {Vendor.ADRENO: (32, 32, 128 if gpu.adreno_generation == 6 else 64), Vendor.AMD: (16, 8, 32)}
    sizes = p.in_slices, p.out_slices, slices(p.height) * slices(p.width)
    return p.suits_winograd and all(a >= b for a, b in zip(sizes, least.get(gpu.vendor, (16, 16, 32)), strict=True))


def _suits_constants(gpu: GpuInfo, p: ConvolutionProblem) -> bool:
    budget = 1024
    if gpu.vendor == Vendor.ADRENO:
        if gpu.api == "opencl" and _BARRED_ADRENO_DRIVER in gpu.driver:
            return False
        budget = 2560 if gpu.adreno_generation in (3, 4, 5) else 3584
    return p.groups == 1 and p.out_slices <= 8 and p.constant_bytes <= budget


def _suits_simd(gpu: GpuInfo, p: ConvolutionProblem) -> bool:
    if gpu.api != "metal" or tuple(map(int, gpu.metal_version.split("."))) < (2, 3) or gpu.apple_generation < 15:
        return False
    if p.precision != "f32" or not p.is_pointwise or p.groups > 1 or p.in_slices % 4 or p.out_slices % 16:
        return False
    waves = p.pixels * -(-p.out_channels // 16) / gpu.compute_units / 32
    return waves >= 8 and p.pixels / (-(-p.pixels // 32) * 32) >= 0.625
