"""Convolutions of NCHW images: read as they lie, or transposed first where that is faster."""

from dataclasses import asdict, replace

from tflite_gpu_ops.backends.packing import pack_epilogue
from tflite_gpu_ops.backends.spec import KernelSpec, Target, ceil_div, power_of_two
from tflite_gpu_ops.ir.operations import OHWI, OIHW, DynamicConvolution, Layouts, NchwConvolution, Problem
from tflite_gpu_ops.selectors import ConvolutionKernel

from .convolution import algorithm_for, constants_spec, convolution_spec, float_spec, nchw_depthwise_spec, unrolls_taps
from .epilogue import epilogue_launch
from .matrix import geometry, product_of
from .tiling import MatrixTiling, choose_tiling
from .transpose import with_transposes
from .weights import bias_of, float_weights
from .winograd import winograd_spec

_BOTH_NCHW = Layouts(True, True)
_MOST_STEP_BYTES = 256  # of a row


def nchw_spec(op: NchwConvolution, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    conv, layouts = op.convolution, op.layouts
    problem = replace(problem, operation=conv)
    if unrolls_taps(conv, problem):
        if layouts == _BOTH_NCHW:
            return nchw_depthwise_spec(conv, problem, batch, target)
        spec = convolution_spec(conv, problem, batch, target)
        return spec and with_transposes(spec, conv, problem, layouts)
    match algorithm := algorithm_for(conv, problem, batch, target):
        case ConvolutionKernel.WINOGRAD:
            return winograd_spec(conv, problem, batch, target, layouts)
        case ConvolutionKernel.CONSTANTS:
            return constants_spec(conv, problem, layouts)
    if layouts == _BOTH_NCHW and (tiling := _shifting_tiling(conv, problem, batch, target)):
        return _shifting_spec(conv, problem, tiling)
    is_simd = algorithm == ConvolutionKernel.SIMD
    if not layouts.input_is_nchw or (is_simd and conv.window.places % 2 == 0):
        return float_spec(conv, problem, batch, target, is_simd, layouts)
    if tiling := _gathering_tiling(conv, problem, batch, target):
        return float_spec(conv, problem, batch, target, is_simd, layouts, tiling)
    product = float_spec(conv, problem, batch, target, is_simd, replace(layouts, input_is_nchw=False))
    return with_transposes(product, conv, problem, Layouts(input_is_nchw=True))


def _gathering_tiling(op: DynamicConvolution, problem: Problem, batch: int, target: Target) -> MatrixTiling | None:
    """Unaligned loads serve a product of one step. Longer ones are slow, and Triton 3.6 gets some of them wrong."""
    product = product_of(op.window, op.groups, batch, problem.inputs[0].dtype.itemsize)
    if op.window.embeds_patches and op.has_layout(OIHW):  # these loads are aligned
        return choose_tiling(replace(product, run=0) if product.depth > 128 else product, target)
    tiling = choose_tiling(product, target)
    if product.depth <= tiling.block_depth:
        return tiling
    if product.depth * product.itemsize > _MOST_STEP_BYTES or not target.has_matrix_cores:
        return None
    return replace(tiling, block_rows=min(tiling.block_rows, 64), block_depth=power_of_two(product.depth), stages=1)


def _shifting_tiling(op: DynamicConvolution, problem: Problem, batch: int, target: Target) -> MatrixTiling | None:
    """Three sets of sums leave room for small tiles only. So the largest layers gain from a transpose."""
    window = op.window
    keeps_width = (window.kernel_width, window.stride_x, window.dilation_x, *window.pads[2:]) == (3, 1, 1, 1, 1)
    is_aligned = window.width % 2 == window.channels % 8 == 0 and problem.inputs[0].dtype.itemsize == 2
    if not (keeps_width and is_aligned and op.groups == 1 and target.has_matrix_cores):
        return None
    columns = 32 if window.out_channels <= 32 else 64
    tiles = batch * window.places / 128 * ceil_div(window.out_channels, columns)
    rows, depth = (128, 32) if tiles >= target.processors / 2 or window.width > 64 else (64, 64)
    if window.channels > 128 and not (rows == 128 and tiles * window.channels <= 1024 * target.processors):
        return None
    if rows // window.width * window.width < 0.75 * rows:
        return None
    depth = max(min(depth, power_of_two(window.channels)), 16)
    return MatrixTiling(rows, columns, depth, 4, min(3, target.shared_bytes // (2 * depth * (rows + 3 * columns))))


def _shifting_spec(op: DynamicConvolution, problem: Problem, tiling: MatrixTiling) -> KernelSpec:
    window, (weights, conversion) = op.window, float_weights(op, problem, OHWI)
    lines, chunks = tiling.block_rows // window.width, ceil_div(window.out_channels, tiling.block_columns)
    constants = {"lines": lines, "chunks": chunks, "steps": ceil_div(window.channels, tiling.block_depth)}
    last = epilogue_launch(
        problem,
        "nchw",
        geometry(window) | asdict(tiling) | constants,
        pack_epilogue(op.epilogue),
        lambda samples: ceil_div(samples * window.out_height, lines) * chunks,
        tiling.warps,
        tiling.stages,
        more=(weights, bias_of(op)),
    )
    return KernelSpec("convolution", f"a product for each column of taps, in {tiling}", [*conversion, last])
