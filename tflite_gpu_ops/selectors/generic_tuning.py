"""How the generic convolution is tuned for each vendor. It affects speed and packing, never results."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .convolution import PRECISIONS, ConvolutionProblem
from .device import GpuInfo, MaliFamily, Vendor
from .weights import WeightLayout, WeightStorage, slices

Triple = tuple[int, int, int]

# For each precision, the most tasks a compute unit has at a block volume of 1, 2 and 4. Beyond the last it is 8.
_MALI_LIMITS = {
    MaliFamily.MIDGARD: ((4096, math.inf), (1024, math.inf), (1024, 4096, math.inf)),
    MaliFamily.BIFROST_1: ((256, 1024, math.inf), (256, 768, 8192), (256, 1024, 2048)),
    MaliFamily.BIFROST_2: ((128, 1024, math.inf), (512, 2048, math.inf), (512, 2048, 4096)),
    MaliFamily.BIFROST_3: ((256, 3072, math.inf), (256, 2048, math.inf), (256, 1536, 4096)),
}


class GenericParams(NamedTuple):
    work_group: Triple
    block: Triple  # a thread's pixels in x and y, and its output slices
    weight_storage: WeightStorage
    weight_layout: WeightLayout = WeightLayout.GROUP_I4O4
    unroll: int = 1  # input slices in one turn of the loop


def generic_convolution_params(gpu: GpuInfo, *, per_row_weights: bool = False, **problem: Any) -> GenericParams:
    """`per_row_weights` is for batched matmul, and for Winograd's middle stage as [batch, 36, tiles, channels]."""
    p = ConvolutionProblem(**problem)
    params = _RULES[gpu.vendor](gpu, p, p.pixels * p.out_slices / gpu.compute_units)
    x, y, depth = params.block
    group_slices = slices(p.out_channels // p.groups)
    if p.groups > 1 and group_slices % depth:
        depth = 2 if depth == 4 and group_slices % 2 == 0 else 1
    if not per_row_weights:
        return params._replace(block=(x, y, depth))
    across, down, deep = params.work_group
    return params._replace(work_group=(across * down, 1, deep), block=(x * y, 1, depth))


def _usual_depth(p: ConvolutionProblem) -> int:
    if p.out_slices % 4 == 0 or p.out_slices >= 8:
        return 4
    return 2 if p.out_slices % 2 == 0 or p.out_slices >= 4 else p.out_slices


def _usual_unroll(p: ConvolutionProblem, depth: int) -> int:
    return math.gcd(p.in_slices, 4 if depth <= 2 else 2)


def _nvidia(gpu: GpuInfo, p: ConvolutionProblem, tasks: float) -> GenericParams:
    depth = _usual_depth(p)
    warps = tasks / (2 * depth) / 32
    for limit in 4, 2:
        if warps < limit <= depth:
            depth //= 2
    return GenericParams(
        (32, 1, 1), (1 if warps < 8 else 2, 1, depth), WeightStorage.LOCAL, unroll=_usual_unroll(p, depth)
    )


def _amd(gpu: GpuInfo, p: ConvolutionProblem, tasks: float) -> GenericParams:
    block = {4: (2, 2, 4), 2: (4, 2, 2)}.get(_usual_depth(p), (4, 4, 1))
    if p.precision != "f16":
        block = _shrunk(block)
    waves = tasks / math.prod(block) / 64
    for limit in 4, 2, 1, 0.5:
        if waves < limit:
            block = _shrunk(block)
    unroll = math.gcd(p.in_slices, max(8 // math.prod(block), 1))
    return GenericParams(
        (8, 4, 1), block, WeightStorage.CONSTANT if gpu.api == "opencl" else WeightStorage.GLOBAL, unroll=unroll
    )


def _shrunk(block: Triple) -> Triple:
    x, y, depth = block
    return (x, y, depth // 2) if depth > 1 else (x, y // 2, 1) if y > 1 else (max(x // 2, 1), 1, 1)


def _intel(gpu: GpuInfo, p: ConvolutionProblem, tasks: float) -> GenericParams:
    depth, broadcasts = _usual_depth(p), gpu.subgroup_sizes and p.precision != "f32_f16"
    storage = WeightStorage.SUBGROUP if broadcasts else WeightStorage.LOCAL
    return GenericParams((16, 1, 1), (1, 1, depth), storage, unroll=_usual_unroll(p, depth))


def _powervr(gpu: GpuInfo, p: ConvolutionProblem, tasks: float) -> GenericParams:
    work_group = gpu.preferred_work_group_multiple or 32, 1, 1
    storage = WeightStorage.LOCAL if gpu.dedicated_local_memory else WeightStorage.GLOBAL
    depth = 8 if p.out_slices % 8 == 0 or p.out_slices >= 32 else _usual_depth(p)
    if p.precision != "f16":
        return GenericParams(work_group, (1, 1, depth), storage)
    depth = min(depth, 4)
    unroll = p.in_slices if depth == 1 and p.in_slices <= 8 else _usual_unroll(p, depth)
    return GenericParams(work_group, (2, 1, depth), storage, unroll=unroll)


def _adreno(gpu: GpuInfo, p: ConvolutionProblem, tasks: float) -> GenericParams:
    wave = {4: 32, 5: 32, 6: 64, 7: 64}.get(gpu.adreno_generation or 0, 16) * (2 if p.precision == "f16" else 1)
    block = ((1, 1, 1), (2, 1, 1), (2, 1, 2), (2, 2, 2))[sum(tasks / wave > limit for limit in (6, 12, 24))]
    if gpu.adreno_generation == 3:
        block = {"f32": (2, 2, 1), "f32_f16": (2, 1, 2), "f16": (2, 2, 2)}[p.precision]
    return GenericParams((8, 2, 1), block, WeightStorage.FOUR_TEXTURES, WeightLayout.TEXTURES_I4)


def _mali(gpu: GpuInfo, p: ConvolutionProblem, tasks: float) -> GenericParams:
    limits = _MALI_LIMITS[min(gpu.mali_family, MaliFamily.BIFROST_3)][PRECISIONS.index(p.precision)]
    volume, is_valhall = 2 ** sum(tasks > limit for limit in limits), gpu.mali_family == MaliFamily.VALHALL
    if not (is_valhall or p.is_pointwise):
        volume = min(volume, 4)
    x, y, depth = {1: (1, 1, 1), 2: (2, 1, 1), 4: (2, 1, 2), 8: (2, 2, 2)}[volume]
    if (volume >= 4 and p.out_slices in (1, 3)) or (volume == 4 and is_valhall and p.precision == "f32"):
        x, y, depth = 2, 2, 1
    if p.width == 1:
        x, y = 1, x * y
    if p.height == 1:
        x, y = x * y, 1
    return GenericParams((4, 4, 1), (x, y, depth), WeightStorage.GLOBAL)


def _apple(gpu: GpuInfo, p: ConvolutionProblem, tasks: float) -> GenericParams:
    volume = 2 ** sum(tasks / 32 >= limit for limit in (16, 32, 64))
    x = y = 1
    if volume > 1 and gpu.apple_generation >= 11:
        x, y = (2, 1) if p.height % 2 and p.width % 2 == 0 else (1, 2)
    depth = min(_usual_depth(p), volume // (x * y))
    across, down = -(-p.width // x) * p.batch, -(-p.height // y)
    is_linear = -(-across * down // 32) < -(-across // 8) * -(-down // 4)
    storage = WeightStorage.LOCAL if gpu.apple_generation <= 8 else WeightStorage.GLOBAL
    unroll = _usual_unroll(p, x * y * depth) if x * y * depth <= 4 else 1
    if p.is_pointwise and depth >= p.out_slices and unroll == p.in_slices:
        storage = WeightStorage.CONSTANT
    return GenericParams(
        (32, 1, 1) if is_linear else (8, 4, 1), (x, y, depth), storage, WeightLayout.GROUP_O4I4, unroll
    )


def _unknown(gpu: GpuInfo, p: ConvolutionProblem, tasks: float) -> GenericParams:
    depth = _usual_depth(p)
    return GenericParams((8, 2, 1), (1, 1, depth), WeightStorage.GLOBAL, unroll=_usual_unroll(p, depth))


_RULES: dict[Vendor, Callable[[GpuInfo, ConvolutionProblem, float], GenericParams]] = {
    Vendor.ADRENO: _adreno,
    Vendor.MALI: _mali,
    Vendor.POWERVR: _powervr,
    Vendor.AMD: _amd,
    Vendor.INTEL: _intel,
    Vendor.NVIDIA: _nvidia,
    Vendor.APPLE: _apple,
    Vendor.UNKNOWN: _unknown,
}
