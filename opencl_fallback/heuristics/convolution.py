"""Takes the vendor's choice of a convolution's algorithm, and describes the direct ones."""

from dataclasses import astuple, replace

import numpy as np

from tflite_gpu_ops.backends.packed_filters import PackedFilters, packed_filters
from tflite_gpu_ops.backends.spec import Input, ceil_div, pack_convolution_epilogue
from tflite_gpu_ops.ir.dtypes import is_floating
from tflite_gpu_ops.ir.operations import Convolution, DynamicConvolution, Problem
from tflite_gpu_ops.selectors import ConvolutionKernel, WeightStorage
from tflite_gpu_ops.selectors.weights import slices

from ..spec import (
    ClKernelSpec,
    ClLaunchSpec,
    ClTarget,
    EpilogueCode,
    Memory,
    PerSample,
    Tensor,
    Triple,
    epilogue_code,
    packed_epilogue_code,
    row_length,
    threads,
    type_name,
)
from . import weights as packing
from .generic import ProductOperands, generic_launches, with_run_time_bytes
from .low_bit import low_bit_of
from .weights import AnyConvolution, Weights, WeightStep
from .winograd import winograd_spec

_DEPTHWISE_ROWS = 2


def convolution_spec(op: AnyConvolution, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec | None:
    low_bit = low_bit_of(op) if isinstance(op, Convolution) else None
    x, weights = problem.inputs[0], packing.weights_of(op, problem, is_converted=not low_bit)
    is_float = is_floating(x.dtype)
    if weights is None or is_float != (is_floating(weights.dtype)) or not (is_float or _has_bytes(op, problem)):
        return None
    product = ProductOperands(op.window, Input(0), x.dtype, weights, zero_point=op.zero_point, low_bit=low_bit)
    if isinstance(op, DynamicConvolution) and op.has_bias:
        product = replace(product, bias=Input(2), bias_dtype=problem.inputs[2].dtype)
    bias_step = op.window.out_channels * (product.bias is not None and not problem.inputs[2].shared)
    if x.shared or weights.per_sample or bias_step:
        product = replace(product, matrices=1, x_step=0 if x.shared else x.size, bias_step=bias_step)
        return _generic_spec(op, problem, product, batch, target)
    if op.is_depthwise and ((packed := packed_filters(op, 4)) or not low_bit):
        return _depthwise_spec(op, problem, product, packed)
    if low_bit:
        return _generic_spec(op, problem, product, batch, target)
    forced = op.algorithm if isinstance(op, DynamicConvolution) else None
    match forced or target.rules.convolution(op, problem, batch, takes_winograd=is_float):
        case ConvolutionKernel.CONSTANTS:
            return _constants_spec(op, problem, product, target)
        case ConvolutionKernel.SIMD if is_float:
            return _simd_spec(product, _ending(op, problem))
        case ConvolutionKernel.WINOGRAD:
            return winograd_spec(op, problem, product, _ending(op, problem), batch, target)
    return _generic_spec(op, problem, product, batch, target)


def _has_bytes(op: AnyConvolution, problem: Problem) -> bool:
    if isinstance(op, DynamicConvolution):
        return problem.inputs[0].dtype.itemsize == problem.inputs[1].dtype.itemsize == 1
    return problem.inputs[0].dtype.itemsize == 1 and np.ptp(op.weights) <= 255


def _ending(op: AnyConvolution, problem: Problem, is_aligned: bool | None = None) -> EpilogueCode:
    """For sums of values that have had their zero points taken off."""
    channels, accumulator_bound = op.window.out_channels, 2**31
    is_aligned = channels % 4 == 0 if is_aligned is None else is_aligned
    if isinstance(op, Convolution) and op.stored.dtype.kind != "f":
        accumulator_bound = 255 * np.abs(op.weights).sum((1, 2, 3), dtype=np.int64)
    return epilogue_code(problem, op.epilogue, channels, accumulator_bound, is_aligned)


def _generic_spec(
    op: AnyConvolution, problem: Problem, product: ProductOperands, batch: int, target: ClTarget
) -> ClKernelSpec:
    is_aligned = product.weights.outputs % 4 == 0
    if isinstance(op, Convolution) and not product.is_float:
        offset = packing.int8_offset(op.weights)
        product = replace(product, weights=replace(product.weights, offset=offset), weight_offset=offset)
        packed = pack_convolution_epilogue(op, row_length(op.window.out_channels), op.zero_point)
        code = packed_epilogue_code(problem, packed, is_aligned)
    else:
        code = _ending(op, problem, is_aligned)
    if isinstance(op, DynamicConvolution) and not product.is_float:
        product = with_run_time_bytes(product, op.zero_point, op.weight_zero_point)
    launches, why = generic_launches(product, code, batch, target)
    return ClKernelSpec("convolution", why, launches)


def _centred(op: AnyConvolution, weights: Weights) -> Weights:
    return replace(weights, offset=op.weight_zero_point) if isinstance(op, DynamicConvolution) else weights


def _depthwise_spec(
    op: AnyConvolution, problem: Problem, product: ProductOperands, packed: PackedFilters | None
) -> ClKernelSpec:
    window, code = op.window, _ending(op, problem)
    weights = replace(_centred(op, product.weights), outputs=window.out_channels, groups=1)
    dtype = product.stored_dtype if product.is_float else np.dtype(np.int16)
    axes = (slices(window.out_channels), packing.OUTPUT_SLICE), (window.taps, packing.NEXT_TAP)
    macros = product.macros | code.macros | {"weight_type": type_name(dtype), "rows": _DEPTHWISE_ROWS, "code_bits": 0}
    stored: tuple[Tensor, ...]
    if packed:
        stored, conversions = packed[1:], []
        macros |= {"code_bits": packed.bits, "has_zeros": packed.zero_points is not None}
    else:
        memory, conversion = packing.packed_buffer(weights, dtype, packing.NEXT_OUTPUT, axes)
        stored, conversions = (memory, None, None), [conversion]
    macros["has_multiplier"] = window.out_channels > window.channels
    macros["kernel_size"] = 3 if window.kernel_height == window.kernel_width == 3 else 0
    strips = window.images * ceil_div(window.out_height, _DEPTHWISE_ROWS)
    numbers = *astuple(window)[1:], PerSample(window.images), op.zero_point
    last = ClLaunchSpec(
        (*code.sources, "depthwise"),
        macros,
        (product.x, *stored, product.bias, *code.arguments, *numbers),
        threads(strips * window.out_width * slices(window.out_channels)),
    )
    return ClKernelSpec("depthwise", f"a thread for one slice in {_DEPTHWISE_ROWS} rows", [*conversions, last])


def _constants_spec(op: AnyConvolution, problem: Problem, product: ProductOperands, target: ClTarget) -> ClKernelSpec:
    window, weights, code = op.window, _centred(op, product.weights), _ending(op, problem)
    dtype = product.stored_dtype if product.is_float else np.dtype(np.int32)
    takes_dots = weights.outputs * slices(weights.inputs) < weights.inputs * slices(weights.outputs)
    memory, conversion = _packed_constants(weights, dtype, takes_dots)
    storage = WeightStorage.CONSTANT if memory.size <= target.capacity.constant_bytes else WeightStorage.GLOBAL
    macros = {"storage": storage, "out_channels": window.out_channels, "inputs_innermost": takes_dots}
    macros |= {"has_half_weights": dtype == np.float16, "x_aligned": window.channels % 4 == 0}
    numbers = *astuple(window)[1:], PerSample(window.places), op.zero_point
    last = ClLaunchSpec(
        (*code.sources, "convolution_constants"),
        product.macros | code.macros | macros,
        (product.x, memory, product.bias, *code.arguments, *numbers),
        threads(window.places),
    )
    why = f"a thread for each pixel, {'dot' if takes_dots else 'plain'} packing in {storage} storage"
    return ClKernelSpec("convolution_constants", why, [*conversion, last])


def _packed_constants(weights: Weights, dtype: np.dtype, takes_dots: bool) -> tuple[Memory, list[ClLaunchSpec]]:
    """Only real lanes are stored, so a last input slice that is not whole takes a launch of its own."""
    taps = weights.taps, packing.NEXT_TAP
    if takes_dots:
        axes = (weights.outputs, packing.NEXT_OUTPUT), taps, (slices(weights.inputs), packing.INPUT_SLICE)
        memory, only = packing.packed_buffer(weights, dtype, packing.NEXT_INPUT, axes)
        return memory, [only]
    middle, (whole, rest) = ((slices(weights.outputs), packing.OUTPUT_SLICE), taps), divmod(weights.inputs, 4)
    per_input, launches = packing.vector_count(middle), []
    memory = Memory(4 * dtype.itemsize * weights.inputs * per_input)
    for first, lanes, count in (0, 4, whole), (4 * whole, rest, 1):
        if lanes * count:
            part = (lanes, packing.NEXT_INPUT), *middle, (count, packing.INPUT_SLICE)
            start = WeightStep(input=first), first * per_input
            launches.append(packing.converter_launch(weights, memory, dtype, packing.NEXT_OUTPUT, part, *start))
    return memory, launches


def _simd_spec(product: ProductOperands, code: EpilogueCode) -> ClKernelSpec:
    window, weights = product.window, product.weights

    def groups(samples: int, work_group: Triple) -> int:
        return ceil_div(window.out_channels, 4 * work_group[0]) * ceil_div(samples * window.places, 4 * work_group[1])

    numbers = PerSample(window.places), window.channels, window.out_channels, *weights.strides[:2]
    only = ClLaunchSpec(
        (*code.sources, "convolution_simd"),
        product.macros | code.macros,
        (product.x, weights.source, product.bias, *code.arguments, *numbers),
        groups,
        (8, 8, 1),
    )
    return ClKernelSpec("convolution_simd", "products of small matrices in local memory", [only])
