"""Each library operation up to its epilogue, and each move."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ...ir.indexing import Shape
from ...ir.operations import (
    Concat,
    Convolution,
    Copy,
    DynamicConvolution,
    FcFcAdd,
    MatMul,
    Pad,
    Pool,
    Problem,
    QuantizedGemm,
    Softmax,
    Strided,
    Take,
    Window,
    accumulator_dtype,
)
from ...ir.packed import MOST_KEPT_VALUES, PackedArray
from ...quantization import fixed_point as fixed
from ...tensors import torch_dtype, upload

Accumulate = Callable[..., torch.Tensor]


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.float32 if x.is_floating_point() else torch.int32, copy=True)


def _padded(x: torch.Tensor, window: Window, fill: float = 0) -> torch.Tensor:
    pads = 0, 0, window.pad_left, window.pad_right, window.pad_top, window.pad_bottom
    x = x.reshape(-1, *window.input_shape)
    return functional.pad(x, pads, value=fill) if any(pads) else x


def _taps(x: torch.Tensor, window: Window) -> Iterator[torch.Tensor]:
    """For each cell of the kernel, what it sees at every place."""
    x = _padded(x, window)
    for row, column in itertools.product(range(window.kernel_height), range(window.kernel_width)):
        seen = x[:, :, row * window.dilation_y :: window.stride_y, column * window.dilation_x :: window.stride_x]
        yield seen[:, :, : window.out_height, : window.out_width]


def _arranged(weights: torch.Tensor, window: Window, groups: int, dtype: torch.dtype) -> torch.Tensor:
    """[samples, out_channels, ...] as [taps, samples, groups, inputs of a group, outputs of a group]."""
    weights = weights.reshape(len(weights), groups, window.out_channels // groups, window.taps, -1)
    return weights.permute(3, 0, 1, 4, 2).to(dtype).contiguous()


def _exact_dtype(op: Convolution, weights: np.ndarray, source: np.dtype) -> torch.dtype:
    """float64 holds any sum of bytes, and TF32 does not touch it. float32 is faster, and holds sums below 2**24.

    Factors of 8 bits also survive the TF32 or bfloat16 that torch may be told to multiply in.
    """
    if weights.dtype.kind == "f":
        return torch.float32 if op.is_depthwise else torch.float64
    is_small = source.itemsize == 1 and 255 * np.abs(weights).sum((1, 2, 3)).max() < 2**24
    return torch.float32 if is_small else torch.float64


def _convolve(x: torch.Tensor, zero_point: int, weights: torch.Tensor, window: Window, is_wide: bool) -> torch.Tensor:
    _, weight_samples, groups, depth, width = weights.shape
    centred = x.to(weights.dtype, copy=True).sub_(zero_point) if zero_point else x.to(weights.dtype)
    samples = max(len(x), weight_samples)
    if weight_samples == groups == 1 and window == Window(window.images, 1, 1, depth, 1, 1, width):  # fully connected
        rows = centred.reshape(-1, depth)
        total = rows.new_empty(rows.shape[0], width).addmm_(rows, weights.view(depth, width), beta=0)
    elif depth == 1:
        total = centred.new_zeros(samples, *window.output_shape[:3], groups, width)
        for seen, cell in zip(_taps(centred, window), weights, strict=True):
            total.addcmul_(seen[..., None], cell.view(-1, 1, 1, 1, groups, width))
    else:
        total = centred.new_empty(weight_samples * groups, samples // weight_samples * window.places, width)
        for tap, seen in enumerate(_taps(centred.expand(samples, *x.shape[1:]), window)):
            rows = seen.reshape(weight_samples, -1, groups, depth).transpose(1, 2).flatten(0, 1)
            total.baddbmm_(rows, weights[tap].flatten(0, 1), beta=min(tap, 1))  # in place, which autocast leaves alone
        total = total.unflatten(0, (-1, groups)).transpose(1, 2)
    total = total.reshape(samples, *window.output_shape)
    if x.is_floating_point():
        return total.float()
    if is_wide:
        return total.long()
    return total.int() if total.dtype == torch.float32 else total.long().int()  # through int64, to wrap


def _convolution(op: Convolution, problem: Problem, device: torch.device) -> Accumulate:
    source, is_wide = problem.inputs[0].dtype, accumulator_dtype(problem) == np.int64
    packed = op.stored if isinstance(op.stored, PackedArray) else PackedArray.of(op.stored)
    if packed.dtype.kind == "f" and packed.bits < 16:  # float16 holds such values exactly, but is slow here
        packed = replace(packed, dtype=np.dtype(np.float32))

    def arranged(channels: range) -> tuple[torch.Tensor, Window]:
        weights, window = packed.rows(channels), replace(op.window, out_channels=len(channels))
        return _arranged(upload(weights[None], device), window, op.groups, _exact_dtype(op, weights, source)), window

    def in_parts(x: torch.Tensor, *residual: torch.Tensor) -> torch.Tensor:
        return torch.cat([_convolve(x, op.zero_point, *arranged(part), is_wide) for part in packed.row_ranges()], -1)

    if device.type == "cpu" and op.groups == 1 and packed.size > MOST_KEPT_VALUES:
        return in_parts
    weights, window = arranged(range(op.window.out_channels))
    return lambda x, *residual: _convolve(x, op.zero_point, weights, window, is_wide)


def _dynamic_convolution(op: DynamicConvolution, problem: Problem, device: torch.device) -> Accumulate:
    is_wide = accumulator_dtype(problem) == np.int64

    def accumulate(x: torch.Tensor, weights: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        weights = weights.as_strided((len(weights), *op.weight_shape), (problem.inputs[1].size, *op.weight_strides))
        weights = _widened(weights) - op.weight_zero_point
        total = _convolve(x, op.zero_point, _arranged(weights, op.window, op.groups, torch.float64), op.window, is_wide)
        return total + rest[0].view(len(rest[0]), 1, 1, 1, -1) if op.has_bias else total

    return accumulate


def _fc_fc_add(op: FcFcAdd, problem: Problem, device: torch.device) -> Accumulate:
    def accumulate(*inputs: torch.Tensor) -> torch.Tensor:
        first, second = (
            x.reshape(-1, weights.shape[2]).double() @ (weights[0].double() - zero_point).T * scale
            for x, weights, scale, zero_point in zip(inputs[:2], inputs[2:4], op.scales, op.zero_points, strict=True)
        )
        if op.keeps_finite:
            largest = torch.finfo(torch.float32).max
            return (
                (first + inputs[4]).clamp(-largest, largest) + (second + inputs[5]).clamp(-largest, largest)
            ).float()
        return sum(inputs[4:], first + second).float()

    return accumulate


def _quantized_gemm(op: QuantizedGemm, problem: Problem, device: torch.device) -> Accumulate:
    def accumulate(x: torch.Tensor, weights: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        vectors = (vector.long() for vector in rest)
        total = ((x.double() - op.zero_point) @ (weights[0].double() - op.weight_zero_point).T).long()
        total = (total + next(vectors) if op.has_bias else total).int().long()  # through int32, to wrap
        multiplier, shift = (next(vectors) if n is None else total.new_full((), n) for n in (op.multiplier, op.shift))
        total = (total << shift.clamp(0, 32)).clamp(-(2**31), 2**31 - 1)
        total, right = fixed.doubling_high_mul(total, multiplier).clamp(max=2**31 - 1), (-shift).clamp(0, 62)
        return (fixed.rounding_shift_right(total, right) + op.out_zero_point).clamp(*op.clamp)

    return accumulate


def _pool(op: Pool, problem: Problem, device: torch.device) -> Accumulate:
    window = op.window
    kernel, stride = (window.kernel_height, window.kernel_width), (window.stride_y, window.stride_x)

    def pooled(x: torch.Tensor) -> torch.Tensor:
        planes = _padded(x.double(), window, 0 if op.average else -torch.inf).flatten(0, 1).permute(0, 3, 1, 2)
        if op.average:
            planes = functional.avg_pool2d(planes, kernel, stride, divisor_override=1)
        else:  # LiteRT's maximum passes over NaN
            planes = functional.max_pool2d(planes.masked_fill(planes.isnan(), -torch.inf), kernel, stride)
        return planes[:, :, : window.out_height, : window.out_width].permute(0, 2, 3, 1).unflatten(0, (len(x), -1))

    counts = pooled(torch.ones(1, *window.input_shape, device=device))[..., :1].clone()

    def accumulate(x: torch.Tensor, *tail_inputs: torch.Tensor) -> torch.Tensor:
        result = pooled(x) / counts if op.average else pooled(x)
        if op.drops_nan:
            result = result.masked_fill(result.isnan(), -torch.inf)
        return result.float() if x.is_floating_point() else (result + 0.5 * result.sign()).int()

    return accumulate


def _softmax(op: Softmax, problem: Problem, device: torch.device) -> Accumulate:
    if op.exponentials is None:
        return lambda x, *residual: (x.view(len(x), -1, op.width, op.inner).double() * op.beta).softmax(2).float()
    table, dtype = upload(op.exponentials, device), op.epilogue.dtype

    def in_fixed_point(exponentials: torch.Tensor) -> torch.Tensor:
        total = (exponentials + 2**11 >> 12).sum(-1, keepdim=True)
        bits = torch.frexp(total.double())[1].long()
        inverse = fixed.one_over_one_plus((total << 62 - bits >> 30) - 2**31)
        return fixed.rounding_shift_right(
            fixed.doubling_high_mul(exponentials, inverse), bits + 11 - 8 * dtype.itemsize
        )

    def in_float32(exponentials: torch.Tensor) -> torch.Tensor:
        total = functools.reduce(torch.add, exponentials.split(1, -1))
        shares = exponentials * (total * op.out_scale).reciprocal()
        return ((shares if dtype.kind == "u" else shares.double()) + 0.5).clamp(max=2**20)

    normalized = in_float32 if table.is_floating_point() else in_fixed_point
    return lambda x, *residual: normalized(table[x.amax(-1, keepdim=True).int() - x.int()]).int()


def _matmul(op: MatMul, problem: Problem, device: torch.device) -> Accumulate:
    def matrices(x: torch.Tensor, layout: Strided, shape: Shape) -> torch.Tensor:
        sample_step, start = x[0].numel(), x.storage_offset() + layout.offset
        return x.as_strided((len(x), *op.stack, *shape), (sample_step, *layout.strides), start)

    def accumulate(left: torch.Tensor, right: torch.Tensor, *tail_inputs: torch.Tensor) -> torch.Tensor:
        a = matrices(left, op.left, (op.rows, op.depth)).double() - op.zero_points[0]
        b = matrices(right, op.right, (op.depth, op.columns)).double() - op.zero_points[1]
        total = a @ b if left.is_floating_point() else (a @ b).long()
        result = total.new_empty(len(total), problem.output.size, dtype=torch_dtype(accumulator_dtype(problem)))
        matrices(result, op.result, (op.rows, op.columns)).copy_(total)
        return result

    return accumulate


def _copy(op: Copy, problem: Problem, device: torch.device) -> Accumulate:
    reversed_axes = [axis for axis, stride in enumerate(op.strides) if stride < 0]
    first = op.offset + sum((op.shape[axis] - 1) * op.strides[axis] for axis in reversed_axes)

    def accumulate(x: torch.Tensor) -> torch.Tensor:
        strides = problem.inputs[0].size, *map(abs, op.strides)
        x = x.as_strided((len(x), *op.shape), strides, x.storage_offset() + first)
        return x.flip([axis + 1 for axis in reversed_axes]) if reversed_axes else x

    return accumulate


def _pad(op: Pad, problem: Problem, device: torch.device) -> Accumulate:
    sizes = zip(op.before, problem.inputs[0].shape, problem.output.shape, strict=True)
    pads = [pad for before, size, out in reversed(list(sizes)) for pad in (before, out - size - before)]
    return lambda x: functional.pad(x, pads, value=op.fill)


def _take(op: Take, problem: Problem, device: torch.device) -> Accumulate:
    places = [(axis + 1, upload(at, device)) for axis, at in op.places.items()]
    return lambda x: functools.reduce(lambda y, pair: y.index_select(*pair), places, x)


def _concat(op: Concat, problem: Problem, device: torch.device) -> Accumulate:
    def joined(*inputs: torch.Tensor) -> torch.Tensor:
        samples = max(map(len, inputs))
        return torch.cat([x.expand(samples, *x.shape[1:]) for x in inputs], op.axis + 1)

    return joined


ACCUMULATORS: dict[type, tuple[str, Callable[[Any, Problem, torch.device], Accumulate]]] = {
    Convolution: ("convolution", _convolution),
    DynamicConvolution: ("dynamic_convolution", _dynamic_convolution),
    FcFcAdd: ("fc_fc_add", _fc_fc_add),
    QuantizedGemm: ("quantized_gemm", _quantized_gemm),
    Copy: ("copy", _copy),
    Pad: ("pad", _pad),
    Take: ("take", _take),
    MatMul: ("matmul", _matmul),
    Concat: ("concat", _concat),
    Pool: ("pool", _pool),
    Softmax: ("softmax", _softmax),
}
