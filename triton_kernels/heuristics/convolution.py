"""Chooses a convolution's algorithm, and describes the direct ones."""

import math
from dataclasses import asdict, dataclass, replace

import numpy as np

from tflite_gpu_ops.backends.packed_filters import PackedFilters, packed_filters
from tflite_gpu_ops.backends.packing import PackedEpilogue, ParamOffset, pack_epilogue
from tflite_gpu_ops.backends.spec import (
    Argument,
    Input,
    KernelSpec,
    LaunchSpec,
    Scratch,
    Target,
    ceil_div,
    pack_convolution_epilogue,
    power_of_two,
    round_up,
)
from tflite_gpu_ops.ir.dtypes import is_floating
from tflite_gpu_ops.ir.epilogue import Epilogue
from tflite_gpu_ops.ir.expr import FLOAT32
from tflite_gpu_ops.ir.operations import (
    HWIO,
    Convolution,
    DynamicConvolution,
    Layouts,
    Problem,
    Window,
    has_narrow_groups,
)
from tflite_gpu_ops.selectors import ConvolutionKernel

from . import tiling as tilings
from .epilogue import epilogue_launch
from .matrix import CHANNELS_LAST, Matrix, geometry, matrix_launch, product_of, with_joined_taps
from .run_time_weights import run_time_weights_spec, takes_run_time_weights
from .stem import stem_spec
from .weights import AnyConvolution, bias_of, float_filters, float_matrix, float_weights, unpacked_bytes
from .winograd import winograd_spec, winograd_wins

_MAX_UNROLLED_TAPS = 49


@dataclass(frozen=True)
class DepthwiseTiling:
    block: int
    rows: int
    warps: int = 4
    loops: bool = False  # over the taps; for integers, with one row of outputs


def convolution_spec(op: AnyConvolution, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    is_float, window = is_floating(op.epilogue.dtype), op.window
    takes_integers = isinstance(op, Convolution) and problem.inputs[0].dtype.itemsize == 1
    if _multiplies_plain_bytes(op, problem):
        return _run_time_bytes_spec(op, problem, batch, target)
    if isinstance(op, DynamicConvolution) and takes_run_time_weights(op, problem):
        return run_time_weights_spec(op, problem, target)
    if problem.inputs[0].shared or not (is_float or takes_integers):
        return None
    if unrolls_taps(op, problem):
        return _depthwise_spec(op, problem, _depthwise_tiling(window, op.groups, batch, target))
    if not is_float and op.is_depthwise:
        return _depthwise_spec(op, problem, DepthwiseTiling(128, 1, loops=True))
    if isinstance(op, Convolution) and not is_float:
        return _integer_spec(op, problem, batch, target)
    if isinstance(op, Convolution) and (stem := stem_spec(op, problem, batch, target)):
        return stem
    match algorithm := algorithm_for(op, problem, batch, target):
        case ConvolutionKernel.WINOGRAD:
            return winograd_spec(op, problem, batch, target)
        case ConvolutionKernel.CONSTANTS:
            return constants_spec(op, problem)
    return float_spec(op, problem, batch, target, is_simd=algorithm == ConvolutionKernel.SIMD)


def nchw_depthwise_spec(op: DynamicConvolution, problem: Problem, batch: int, target: Target) -> KernelSpec:
    """A lane has one column, since a row's neighbours are not aligned for wider loads."""
    return _depthwise_spec(op, problem, DepthwiseTiling(128, _rows(op.window, 128, batch, target)), is_nchw=True)


def unrolls_taps(op: AnyConvolution, problem: Problem) -> bool:
    """Whether it is for the depthwise kernel."""
    window = op.window
    is_narrow = has_narrow_groups(window.channels // op.groups, window.out_channels, op.groups)
    suits = is_narrow if is_floating(op.epilogue.dtype) else op.is_depthwise
    return suits and window.taps <= _MAX_UNROLLED_TAPS and _shares_weights(op, problem)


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


def algorithm_for(op: AnyConvolution, problem: Problem, batch: int, target: Target) -> ConvolutionKernel:
    """The vendor's choice, but for the departures that benchmarks/operators.py shows to be faster."""
    if isinstance(op, DynamicConvolution) and op.algorithm:
        return op.algorithm
    is_free = _shares_weights(op, problem) and not problem.slot  # only the matrix kernel writes into one
    if target.rules.are_binding:
        choice = target.rules.convolution(op, problem, batch) if is_free else ConvolutionKernel.GENERIC
    elif is_free and winograd_wins(op, problem, batch, target):
        choice = ConvolutionKernel.WINOGRAD
    else:
        choice = ConvolutionKernel.SIMD if op.window.is_pointwise else ConvolutionKernel.GENERIC
    if choice == ConvolutionKernel.WINOGRAD and isinstance(op, Convolution) and op.weight_bits < 8:
        return ConvolutionKernel.GENERIC  # transformed filters cannot stay packed
    return choice


def float_spec(
    op: AnyConvolution,
    problem: Problem,
    batch: int,
    target: Target,
    is_simd: bool,
    layouts: Layouts = CHANNELS_LAST,
    tiling: tilings.MatrixTiling | None = None,
) -> KernelSpec:
    matrix, conversion = float_matrix(op, problem, layouts.input_is_nchw)
    itemsize = (op.weights if isinstance(op, Convolution) else problem.inputs[0]).dtype.itemsize
    window = op.window if layouts.input_is_nchw else with_joined_taps(op.window, op.groups)
    product = product_of(window, op.groups, batch, itemsize, matrix.differs_by_sample)
    tiling = tiling or _float_tiling(op, problem, product, target)
    epilogue = pack_epilogue(op.epilogue, _row_length(op, tiling) if isinstance(op, Convolution) else 1)
    if tiling.splits == 1:
        launches = [matrix_launch(problem, window, op.groups, matrix, epilogue, tiling, is_simd, layouts=layouts)]
    else:
        totals = Scratch(op.window.places * tiling.splits * op.window.out_channels, FLOAT32)
        bare = pack_epilogue(Epilogue(FLOAT32))
        launches = [
            matrix_launch(problem, window, op.groups, matrix, bare, tiling, is_simd, y=totals, layouts=layouts),
            _summing_launch(op, problem, totals, epilogue, tiling, layouts),
        ]
    name = "convolution_simd" if is_simd else "convolution"
    return KernelSpec(name, f"a matrix product in {tiling}", [*conversion, *launches])


def _float_tiling(
    op: AnyConvolution, problem: Problem, product: tilings.Product, target: Target
) -> tilings.MatrixTiling:
    may_share = _shares_weights(op, problem)  # `summed` has one bias for all samples
    return (may_share and tilings.shared_tiling(product, target)) or tilings.choose_tiling(product, target)


def _summing_launch(
    op: AnyConvolution,
    problem: Problem,
    totals: Scratch,
    epilogue: PackedEpilogue,
    tiling: tilings.MatrixTiling,
    layouts: Layouts,
) -> LaunchSpec:
    window = op.window
    rows = 32 if layouts.output_is_nchw else 8
    columns = 16 if layouts.output_is_nchw else 64
    chunks = ceil_div(window.out_channels, columns)
    constants = {"block_rows": rows, "block_columns": columns, "chunks": chunks, "splits": tiling.splits}
    return epilogue_launch(
        problem,
        "convolution.summed",
        geometry(window, layouts) | constants,
        epilogue,
        lambda samples: ceil_div(samples * window.places, rows) * chunks,
        x=totals,
        more=(bias_of(op),),
        channels=window.out_channels,
    )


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
    is_packed = op.weight_bits < 8 and len(planes) == 1
    stored, unpacking = unpacked_bytes(op, problem, padded.shape) if is_packed else (planes, [])
    matrix = Matrix(stored, padded.shape[1], padded.shape[2], column_stride=padded.shape[2], planes=len(planes))
    last = matrix_launch(problem, window, groups, matrix, epilogue, tiling, window.is_pointwise)
    return KernelSpec("convolution", f"a matrix product in {tiling}", [*unpacking, last])


def _row_length(op: AnyConvolution, tiling: tilings.MatrixTiling) -> int:
    return round_up(op.window.out_channels + -(op.window.out_channels // op.groups) % tiling.block_columns, 4)


def _int8_planes(weights: np.ndarray) -> np.ndarray:
    """int8 arrays that add up to the weights. One serves int8 files, and two most uint8 ones."""
    planes = [weights.clip(-128, 127)]
    while (weights := weights - planes[-1]).any():
        planes.append(weights.clip(-128, 127))
    return np.array(planes, np.int8)


def constants_spec(op: AnyConvolution, problem: Problem, layouts: Layouts = CHANNELS_LAST) -> KernelSpec:
    window, (weights, conversion, is_oihw) = op.window, float_filters(op, problem, layouts.input_is_nchw)
    depth, columns = window.taps * window.channels, power_of_two(window.out_channels)
    rows, unrolled = max(1024 // columns, 128), max(n for n in range(1, 33) if depth % n == 0)
    constants = {"depth": depth, "unrolled": unrolled, "block_rows": rows, "block_columns": columns}
    last = epilogue_launch(
        problem,
        "convolution.constants",
        geometry(window, layouts) | constants | {"has_taps_inside": is_oihw},
        pack_epilogue(op.epilogue, columns),
        lambda samples: ceil_div(samples * window.places, rows),
        more=(weights, bias_of(op)),
    )
    return KernelSpec("convolution_constants", "unrolled, with all outputs of a pixel together", [*conversion, last])


def _depthwise_spec(op: AnyConvolution, problem: Problem, tiling: DepthwiseTiling, is_nchw: bool = False) -> KernelSpec:
    window = op.window
    runs = ceil_div(window.out_width * window.out_channels, tiling.block)
    strips = ceil_div(window.out_height, tiling.rows)
    group_depth = window.channels // op.groups
    weights: Argument
    conversion: list[LaunchSpec]
    packed = packed_filters(op)
    if is_nchw and isinstance(op, DynamicConvolution):  # each lane loads its own weights, wherever they lie
        weights, conversion, strides = Input(1), [], op.weight_strides
    else:
        weights, conversion = _depthwise_weights(op, problem, packed)
        tap = group_depth * window.out_channels
        strides = 1, window.kernel_width * tap, tap, window.out_channels
    if isinstance(op, Convolution) and op.stored.dtype.kind != "f":
        epilogue = pack_convolution_epilogue(op, window.out_channels, op.zero_point)
    else:
        epilogue = pack_epilogue(op.epilogue, window.out_channels)
    constants = {"runs": runs, "strips": strips, "weight_bits": packed.bits if packed else 0}
    constants["waits_for_weights"] = isinstance(op, DynamicConvolution) or bool(conversion)
    if packed and isinstance(op, Convolution):
        constants |= {"has_zero_points": packed.zero_points is not None, "has_scales": packed.scales is not None}
        constants["has_half_weights"] = op.stored.dtype == np.float16
    constants |= {"group_depth": group_depth, "group_columns": window.out_channels // op.groups}
    last = epilogue_launch(
        problem,
        "depthwise",
        asdict(window) | asdict(tiling) | constants | {"is_nchw": is_nchw, "weight_strides": strides},
        epilogue,
        lambda samples: samples * window.images * strips * runs,
        tiling.warps,
        more=(weights, bias_of(op)),
    )
    how = "a loop over taps" if tiling.loops else "unrolled taps"
    why = f"{how}, {tiling.rows} rows of {tiling.block} values a program"
    return KernelSpec("depthwise", why, [*conversion, last])


def _depthwise_weights(
    op: AnyConvolution, problem: Problem, packed: PackedFilters | None
) -> tuple[Argument, list[LaunchSpec]]:
    if packed:
        return tuple(packed.codes if each is None else each for each in packed[1:]), []
    if isinstance(op, Convolution) and op.stored.dtype.kind != "f":
        return op.weights.transpose(HWIO).astype(np.int32), []
    return float_weights(op, problem, HWIO)


def _depthwise_tiling(window: Window, groups: int, batch: int, target: Target) -> DepthwiseTiling:
    run = window.out_width * window.out_channels
    block = min(max(power_of_two(run), 128), 512 if groups == window.channels else 128)
    return DepthwiseTiling(block, _rows(window, block, batch, target), block // 128 if groups == window.channels else 4)


def _rows(window: Window, block: int, batch: int, target: Target) -> int:
    run = window.out_width * window.out_channels
    most_lines = 48 // window.kernel_width
    most = (most_lines - window.kernel_height) // window.stride_y + 1 if window.dilation_y == 1 else 1
    most = min(most, 7, batch * window.images * window.out_height * ceil_div(run, block) // (8 * target.processors))
    return ceil_div(window.out_height, ceil_div(window.out_height, max(most, 1)))
