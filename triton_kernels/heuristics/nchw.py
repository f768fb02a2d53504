"""Convolutions of NCHW images: read as they lie, or transposed first where that is faster."""

from dataclasses import asdict, replace

from tflite_gpu_ops.backends.packing import pack_epilogue
from tflite_gpu_ops.backends.spec import KernelSpec, Target, ceil_div, power_of_two
from tflite_gpu_ops.ir.operations import OHWI, DynamicConvolution, Layouts, NchwConvolution, Problem
from tflite_gpu_ops.selectors import ConvolutionKernel

from .convolution import algorithm_for, convolution_spec, float_spec, nchw_depthwise_spec, unrolls_taps
from .epilogue import epilogue_launch
from .matrix import geometry, product_of
from .tiling import MatrixTiling, choose_tiling
from .transpose import with_transposes
from .weights import bias_of, float_weights

_PRODUCTS = ConvolutionKernel.GENERIC, ConvolutionKernel.SIMD


def nchw_spec(op: NchwConvolution, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    conv, layouts = op.convolution, op.layouts
    problem = replace(problem, operation=conv)
    if unrolls_taps(conv, problem):
        if layouts.input_is_nchw and layouts.output_is_nchw:
            return nchw_depthwise_spec(conv, problem, batch, target)
    elif (algorithm := algorithm_for(conv, problem, batch, target)) in _PRODUCTS:
        if layouts == Layouts(True, True) and (tiling := _shifting_tiling(conv, problem, batch, target)):
            return _shifting_spec(conv, problem, tiling)
        is_simd = algorithm == ConvolutionKernel.SIMD
        is_direct = (is_simd and conv.window.places % 2 == 0) or _gathers(conv, problem, batch, target)
        is_transposed = layouts.input_is_nchw and not is_direct
        own = replace(layouts, input_is_nchw=False) if is_transposed else layouts
        direct = float_spec(conv, problem, batch, target, is_simd, own)
        return with_transposes(direct, conv, problem, Layouts(input_is_nchw=is_transposed))
    spec = convolution_spec(conv, problem, batch, target)
    return spec and with_transposes(spec, conv, problem, layouts)


def _gathers(op: DynamicConvolution, problem: Problem, batch: int, target: Target) -> bool:
    """Unaligned loads serve a product of one step. Longer ones are slow, and Triton 3.6 gets some of them wrong."""
    product = product_of(op.window, op.groups, batch, problem.inputs[0].dtype.itemsize)
    return product.depth <= choose_tiling(product, target).block_depth and product.columns <= 128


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
