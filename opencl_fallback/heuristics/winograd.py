"""Winograd's F(4x4, 3x3): an input transform, a 1x1 convolution with weights for each of 36 rows, and one back."""

from dataclasses import astuple, replace

import numpy as np

from tflite_gpu_ops.backends import winograd
from tflite_gpu_ops.backends.packing import pack_epilogue
from tflite_gpu_ops.backends.spec import Input
from tflite_gpu_ops.ir.epilogue import Epilogue
from tflite_gpu_ops.ir.indexing import Shape, strides_of
from tflite_gpu_ops.ir.operations import Convolution, Problem, Window
from tflite_gpu_ops.selectors import Vendor
from tflite_gpu_ops.selectors.weights import slices

from ..spec import (
    ClKernelSpec,
    ClLaunchSpec,
    ClTarget,
    EpilogueCode,
    Memory,
    PerSample,
    Tensor,
    packed_epilogue_code,
    reading,
    threads,
)
from .generic import ProductOperands, generic_launches
from .weights import AnyConvolution, Weights, WeightStep

_FLOAT32 = np.dtype(np.float32)


def winograd_spec(
    op: AnyConvolution, problem: Problem, product: ProductOperands, code: EpilogueCode, batch: int, target: ClTarget
) -> ClKernelSpec:
    window, strides = op.window, product.weights.strides
    takes_tiles = target.rules.gpu.vendor in (Vendor.APPLE, Vendor.AMD)
    tiles, rows = slices(window.out_height) * slices(window.out_width), 4 if takes_tiles else 1
    cells, products = (Memory(4 * window.images * 36 * tiles * n, True) for n in (window.channels, window.out_channels))
    filters, filter_launches = _filters(op, product.weights)
    steps = strides_of(window.input_shape)
    first = _spread(window, winograd.INPUT, product.x, product.dtype, steps, cells, 6 if takes_tiles else 1)

    row = Window(1, 1, tiles, window.channels, 1, tiles, window.out_channels)
    middle = ProductOperands(row, cells, _FLOAT32, filters, matrices=36 * window.images, x_step=tiles * window.channels)
    plain = packed_epilogue_code(problem, pack_epilogue(Epilogue(_FLOAT32)), window.out_channels % 4 == 0, products)
    middle_launches, why = generic_launches(middle, plain, batch, target)

    numbers = PerSample(window.images), strides.output, 3 * strides.tap, strides.tap, strides.input
    last = ClLaunchSpec(
        (*code.sources, "winograd_output"),
        product.macros | code.macros | {"matrix": winograd.OUTPUT.tolist(), "rows": rows},
        (product.x, product.weights.source, product.bias, *code.arguments, *astuple(window)[1:], products, *numbers),
        threads(window.images * (4 // rows) * tiles * slices(window.out_channels)),
    )
    why = f"transforms of {'a tile' if takes_tiles else 'a row'} a thread, around 36 products with {why}"
    return ClKernelSpec("convolution_winograd", why, [*filter_launches, first, *middle_launches, last])


def _filters(op: AnyConvolution, weights: Weights) -> tuple[Weights, list[ClLaunchSpec]]:
    outputs, inputs, strides = weights.outputs, weights.inputs, weights.strides
    filters = Weights(None, _FLOAT32, outputs, inputs, WeightStep(inputs, 1, matrix=outputs * inputs), matrices=36)
    if isinstance(op, Convolution):
        return replace(filters, source=winograd.transformed_filters(op.weights)), []
    if op.has_winograd_filters:
        return replace(filters, source=Input(2 + op.has_bias)), []
    memory, steps = Memory(4 * outputs * 36 * inputs), (strides.output, 3 * strides.tap, strides.tap, strides.input)
    spread = _spread(
        Window(outputs, 3, 3, inputs, 1, 1, 1), winograd.FILTER, weights.source, weights.dtype, steps, memory, 6
    )
    return replace(filters, source=memory, strides=WeightStep(36 * inputs, 1, matrix=inputs)), [spread]


def _spread(
    window: Window, matrix: np.ndarray, x: Tensor, dtype: np.dtype, steps: Shape, y: Memory, rows: int
) -> ClLaunchSpec:
    down, across = slices(window.out_height), slices(window.out_width)
    macros = {"matrix": matrix.tolist(), "size": matrix.shape[1], "rows": rows, "x_aligned": window.channels % 4 == 0}
    sizes = *window.input_shape[1:], down, across, window.pad_top, window.pad_left
    return ClLaunchSpec(
        ("winograd_input",),
        reading(dtype) | macros,
        (x, y, PerSample(window.images), *sizes, *steps),
        threads(window.images * (6 // rows) * down * across * slices(window.channels)),
        is_setup=not y.per_sample,
    )
