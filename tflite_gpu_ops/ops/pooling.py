"""What lies between the convolutions of a network, for `optimize`. It checks the arguments, and they are 4D floats."""

import functools
import operator

import torch

from ..ir.expr import call, select
from ..ir.indexing import Shape, affine, clipped, indices, load, load_all, offset_in, store
from ..ir.operations import Fused
from ..tensors import numpy_dtype
from .arguments import FLOATS, check_tensor, is_channels_last, new_result
from .dispatch import CACHED_CALLS, Run, run
from .library import define

Tensor = torch.Tensor
_AXES = "batch", "channels", "height", "width"


def _allocate_pool(x: Tensor, kernel: Shape, stride: Shape, padding: Shape, sizes: Shape) -> Tensor:
    check_tensor("input", x, FLOATS, x.device, _AXES)
    return new_result(x, (*x.shape[:2], *sizes), x.dtype, is_channels_last(x))


def _fill_pool(y: Tensor, x: Tensor, kernel: Shape, stride: Shape, padding: Shape, _: Shape) -> Run:
    """NCHW images count as one image for each channel."""
    x, y = (each.permute(0, 2, 3, 1)[:, None] if is_channels_last(x) else each[..., None] for each in (x, y))
    return run(_max_pool(x.shape[1:], y.shape[1:], kernel, stride, padding, x.dtype), [x], [], y)


@functools.lru_cache(CACHED_CALLS)
def _max_pool(source: Shape, result: Shape, kernel: Shape, stride: Shape, padding: Shape, dtype: torch.dtype) -> Fused:
    """A tap outside the image reads the nearest cell inside, which its window holds anyway."""
    image, row, column, channel = places = indices(result)
    lines, pixels = (
        [clipped(affine([(at, step)], tap - pad), size) for tap in range(taps)]
        for at, taps, step, pad, size in zip((row, column), kernel, stride, padding, source[1:3], strict=True)
    )
    size = torch.Size(source).numel()
    offsets = [offset_in(source, (image, line, pixel, channel)) for line in lines for pixel in pixels]
    cells = [load(0, numpy_dtype(dtype), size, offset) for offset in offsets]
    largest = functools.reduce(functools.partial(call, "maximum"), cells)
    # NaN wins, as in torch. Only a NaN makes this sum one, and it costs half of what a test of each cell does.
    total = functools.reduce(operator.add, [call("abs", cell) for cell in cells])
    return Fused("max_pool", (store(0, offset_in(result, places), select(total != total, total, largest)),))


def _allocate_mean(x: Tensor, strides: Shape) -> Tensor:
    check_tensor("input", x, FLOATS, x.device, _AXES)
    return x.new_empty_strided((*x.shape[:2], 1, 1), strides)


def _fill_mean(y: Tensor, x: Tensor, _: Shape) -> Run:
    x = x.permute(0, 2, 3, 1)
    return run(_mean(x.shape[1] * x.shape[2], x.shape[3], x.dtype), [x], [], y)


@functools.lru_cache(CACHED_CALLS)
def _mean(pixels: int, channels: int, dtype: torch.dtype) -> Fused:
    total = load_all(0, numpy_dtype(dtype), (pixels, channels)).sum(-2)
    return Fused("image_mean", (store(0, indices((channels,))[0], total * (1 / pixels)),))


def _allocate_scaled(x: Tensor, gate: Tensor) -> Tensor:
    check_tensor("input", x, FLOATS, x.device, _AXES)
    check_tensor("gate", gate, (x.dtype,), x.device, (*x.shape[:2], 1, 1))
    return new_result(x, x.shape, x.dtype, channels_last=True)


def _fill_scaled(y: Tensor, x: Tensor, gate: Tensor) -> Run:
    x = x.permute(0, 2, 3, 1)
    return run(_scaled(x.shape[1] * x.shape[2], x.shape[3], x.dtype), [x, gate], [], y.permute(0, 2, 3, 1))


@functools.lru_cache(CACHED_CALLS)
def _scaled(pixels: int, channels: int, dtype: torch.dtype) -> Fused:
    shape = pixels, channels
    product = load_all(0, numpy_dtype(dtype), shape) * load_all(1, numpy_dtype(dtype), (channels,))
    return Fused("scale_channels", (store(0, offset_in(shape, indices(shape)), product),))


max_pool = define(
    "_max_pool(Tensor x, int[2] kernel, int[2] stride, int[2] padding, int[2] sizes) -> Tensor",
    _allocate_pool,
    _fill_pool,
)
image_mean = define("_image_mean(Tensor x, int[4] strides) -> Tensor", _allocate_mean, _fill_mean)
scale_channels = define("_scale_channels(Tensor x, Tensor gate) -> Tensor", _allocate_scaled, _fill_scaled)
