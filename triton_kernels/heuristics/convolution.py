"""Chooses a convolution's algorithm, and describes the direct ones."""

import math
from dataclasses import asdict, dataclass, replace

import numpy as np

from tflite_gpu_ops.backends.packing import ParamOffset, pack_epilogue
from tflite_gpu_ops.backends.spec import (
    KernelSpec,
    Target,
    ceil_div,
    pack_convolution_epilogue,
    power_of_two,
    round_up,
)
from tflite_gpu_ops.ir.dtypes import is_floating
from tflite_gpu_ops.ir.operations import Convolution, DynamicConvolution, Problem, Window, has_narrow_groups
from tflite_gpu_ops.selectors import ConvolutionKernel

from . import tiling as tilings
from .epilogue import epilogue_launch
from .matrix import Matrix, geometry, matrix_launch, product_of
from .run_time_weights import run_time_weights_spec, takes_run_time_weights
from .weights import HWIO, OHWI, AnyConvolution, bias_of, float_matrix, float_weights
from .winograd import winograd_spec, winograd_wins

_MAX_UNROLLED_TAPS = 49


@dataclass(frozen=True)
class DepthwiseTiling:
    block: int
    rows: int
    warps: int = 4


def convolution_spec(op: AnyConvolution, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    is_float, window = is_floating(op.epilogue.dtype), op.window
    takes_integers = isinstance(op, Convolution) and problem.inputs[0].dtype.itemsize == 1
    if _multiplies_plain_bytes(op, problem):
        return _run_time_bytes_spec(op, problem, batch, target)
    if isinstance(op, DynamicConvolution) and takes_run_time_weights(op, problem):
        return run_time_weights_spec(op, problem, target)
    if problem.inputs[0].shared or not (is_float or takes_integers):
        return None
    is_narrow = has_narrow_groups(window.channels // op.groups, window.out_channels, op.groups)
    if (
        (is_narrow if is_float else op.is_depthwise)
        and window.taps <= _MAX_UNROLLED_TAPS
        and _shares_weights(op, problem)
    ):
        return _depthwise_spec(op, problem, _depthwise_tiling(window, op.groups, batch, target))
    if isinstance(op, Convolution) and not is_float:
        return _integer_spec(op, problem, batch, target)
    match algorithm := _algorithm(op, problem, batch, target):
        case ConvolutionKernel.WINOGRAD:
            return winograd_spec(op, problem, batch, target)
        case ConvolutionKernel.CONSTANTS:
            return _constants_spec(op, problem)
    return _float_spec(op, problem, batch, target, is_simd=algorithm == ConvolutionKernel.SIMD)


def _multiplies_plain_bytes(op: AnyConvolution, problem: Problem) -> bool:
    """As a dynamic-range layer does. With no zero points, weights need no packing."""
    if not isinstance(op, DynamicConvolution) or op.zero_point or op.weight_zero_point or op.is_depthwise:
        return False
    are_bytes = all(x.dtype == np.int8 for x in problem.inputs[:2]) and not problem.inputs[0].shared
    return are_bytes and math.prod(op.weight_shape[1:]) <= tilings.MAX_EXACT_DEPTH


def _run_time_bytes_spec(op: AnyConvolution, problem: Problem, batch: int, target: Target) -> KernelSpec:
    matrix, conversion = float_matrix(op, problem)
    tiling = tilings.choose_tiling(product_of(op.window, op.groups, batch, 1, matrix.differs_by_sample), target)
    epilogue = replace(pack_epilogue(op.epilogue, _row_length(op, tiling)), reads_words=True)
    last = matrix_launch(problem, op.window, op.groups, matrix, epilogue, tiling, op.window.is_pointwise)
    return KernelSpec("convolution", f"a matrix product in {tiling}", [*conversion, last])


def _shares_weights(op: AnyConvolution, problem: Problem) -> bool:
    return isinstance(op, Convolution) or all(operand.shared for operand in problem.inputs[1 : 2 + op.has_bias])


def _algorithm(op: AnyConvolution, problem: Problem, batch: int, target: Target) -> ConvolutionKernel:
    """The vendor's choice, but for the departures that benchmarks/operators.py shows to be faster."""
    if isinstance(op, DynamicConvolution) and op.algorithm:
        return op.algorithm
    is_free = _shares_weights(op, problem) and not problem.slot  # only the matrix kernel writes into one
    choice = target.rules.convolution(op, problem, batch) if is_free else ConvolutionKernel.GENERIC
    if target.rules.are_binding or (choice == ConvolutionKernel.WINOGRAD and winograd_wins(op, problem, batch, target)):
        return choice
    return ConvolutionKernel.SIMD if op.window.is_pointwise else ConvolutionKernel.GENERIC


def _float_spec(op: AnyConvolution, problem: Problem, batch: int, target: Target, is_simd: bool) -> KernelSpec:
    matrix, conversion = float_matrix(op, problem)
    itemsize = (op.weights if isinstance(op, Convolution) else problem.inputs[0]).dtype.itemsize
    product = product_of(op.window, op.groups, batch, itemsize, matrix.differs_by_sample)
    tiling = tilings.choose_tiling(product, target)
    epilogue = pack_epilogue(op.epilogue, _row_length(op, tiling) if isinstance(op, Convolution) else 1)
    launches = [*conversion, matrix_launch(problem, op.window, op.groups, matrix, epilogue, tiling, is_simd)]
    return KernelSpec("convolution_simd" if is_simd else "convolution", f"a matrix product in {tiling}", launches)


def _integer_spec(op: Convolution, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    window, groups = op.window, op.groups
    tiling = tilings.packed_int8_tiling(replace(product_of(window, groups, batch, 1), count=1), target)
    weights = op.weights.reshape(groups, window.out_channels // groups, -1)
    _, columns, depth = weights.shape
    padded = np.pad(weights, ((0, 0), (0, -columns % tiling.block_columns), (0, -depth % tiling.block_depth)))
    planes = _int8_planes(padded)
    if planes.nbytes >= 2**31 or 128 * np.abs(weights).sum(2).max() >= 2**31:
        return None  # tl.dot saturates, where LiteRT wraps
    tiling = tilings.with_planes(tiling, len(planes), target)
    offset = 128 * (problem.inputs[0].dtype.kind == "u")  # what the kernel takes off x
    epilogue = pack_convolution_epilogue(op, _row_length(op, tiling), op.zero_point - offset)
    epilogue.words[ParamOffset.PADDING] = op.zero_point  # padding is read before that
    matrix = Matrix(planes, padded.shape[1], padded.shape[2], column_stride=padded.shape[2], planes=len(planes))
    only = matrix_launch(problem, window, groups, matrix, epilogue, tiling, window.is_pointwise)
    return KernelSpec("convolution", f"a matrix product in {tiling}", [only])


def _row_length(op: AnyConvolution, tiling: tilings.MatrixTiling) -> int:
    return round_up(op.window.out_channels + -(op.window.out_channels // op.groups) % tiling.block_columns, 4)


def _int8_planes(weights: np.ndarray) -> np.ndarray:
    """int8 arrays that add up to the weights. One serves int8 files, and two most uint8 ones."""
    planes = [weights.clip(-128, 127)]
    while (weights := weights - planes[-1]).any():
        planes.append(weights.clip(-128, 127))
    return np.array(planes, np.int8)


def _constants_spec(op: AnyConvolution, problem: Problem) -> KernelSpec:
    window, (weights, conversion) = op.window, float_weights(op, problem, OHWI)
    depth, columns = window.taps * window.channels, power_of_two(window.out_channels)
    rows, unrolled = max(1024 // columns, 128), max(n for n in range(1, 33) if depth % n == 0)
    last = epilogue_launch(
        problem,
        "convolution.constants",
        geometry(window) | {"depth": depth, "unrolled": unrolled, "block_rows": rows, "block_columns": columns},
        pack_epilogue(op.epilogue, columns),
        lambda samples: ceil_div(samples * window.places, rows),
        more=(weights, bias_of(op)),
    )
    return KernelSpec("convolution_constants", "unrolled, with all outputs of a pixel together", [*conversion, last])


def _depthwise_spec(op: AnyConvolution, problem: Problem, tiling: DepthwiseTiling) -> KernelSpec:
    window = op.window
    runs = ceil_div(window.out_width * window.out_channels, tiling.block)
    strips = ceil_div(window.out_height, tiling.rows)
    weights, conversion = float_weights(op, problem, HWIO)
    if isinstance(op, Convolution) and op.weights.dtype.kind != "f":
        weights = op.weights.transpose(HWIO).astype(np.int32)
        epilogue = pack_convolution_epilogue(op, window.out_channels, op.zero_point)
    else:
        epilogue = pack_epilogue(op.epilogue, window.out_channels)
    constants = {"runs": runs, "strips": strips, "waits_for_weights": isinstance(op, DynamicConvolution)}
    constants |= {"group_depth": window.channels // op.groups, "group_columns": window.out_channels // op.groups}
    last = epilogue_launch(
        problem,
        "depthwise",
        asdict(window) | asdict(tiling) | constants,
        epilogue,
        lambda samples: samples * window.images * strips * runs,
        tiling.warps,
        more=(weights, bias_of(op)),
    )
    why = f"unrolled taps, {tiling.rows} rows of {tiling.block} values a program"
    return KernelSpec("depthwise", why, [*conversion, last])


def _depthwise_tiling(window: Window, groups: int, batch: int, target: Target) -> DepthwiseTiling:
    run = window.out_width * window.out_channels
    block = min(max(power_of_two(run), 128), 512 if groups == window.channels else 128)
    most_lines = 48 // window.kernel_width
    most = (most_lines - window.kernel_height) // window.stride_y + 1 if window.dilation_y == 1 else 1
    most = min(most, 7, batch * window.images * window.out_height * ceil_div(run, block) // (8 * target.processors))
    rows = ceil_div(window.out_height, ceil_div(window.out_height, max(most, 1)))
    return DepthwiseTiling(block, rows, block // 128 if groups == window.channels else 4)
