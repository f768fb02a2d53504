"""Float weights in the layout that a kernel reads. Constants are packed now; a converter launch packs run-time ones."""

import math
from dataclasses import replace

from tflite_gpu_ops.backends.spec import Argument, Input, LaunchSpec, Scratch
from tflite_gpu_ops.ir.indexing import Shape, strides_of
from tflite_gpu_ops.ir.operations import Convolution, DynamicConvolution, Problem

from .fused import gathering_launch
from .matrix import Matrix
from .transpose import transpose_launch

AnyConvolution = Convolution | DynamicConvolution

OHWI, HWIO, OIHW = (0, 1, 2, 3), (1, 2, 3, 0), (0, 3, 1, 2)


def float_weights(op: AnyConvolution, problem: Problem, layout: Shape) -> tuple[Argument, list[LaunchSpec]]:
    if isinstance(op, Convolution):
        return op.weights.transpose(layout), []
    if _has_layout(op, layout):
        return Input(1), []
    shape, strides = (tuple(values[axis] for axis in layout) for values in (op.weight_shape, op.weight_strides))
    converted = Scratch(math.prod(shape), problem.inputs[1].dtype, problem.inputs[1].shared)
    if layout == OHWI and converted.shared and _has_layout(op, OIHW):  # each filter is an NCHW image
        return converted, [transpose_launch((1, *shape[1:]), Input(1), converted, to_nchw=False).for_samples(shape[0])]
    return converted, [gathering_launch(problem, 1, shape, strides, converted)]


def float_matrix(op: AnyConvolution, problem: Problem) -> tuple[Matrix, list[LaunchSpec]]:
    """The matrix kernel reads both OHWI and HWIO, which is how a batched matmul's right side comes."""
    channels, depth = op.window.out_channels, op.window.taps * op.window.channels // op.groups
    is_hwio = isinstance(op, DynamicConvolution) and _has_layout(op, HWIO) and not _has_layout(op, OHWI)
    weights, conversion = float_weights(op, problem, HWIO if is_hwio else OHWI)
    matrix = Matrix(weights, channels // op.groups, depth, *((1, channels) if is_hwio else (depth, 1)))
    if isinstance(op, DynamicConvolution):
        weights_stride = channels * depth * (not problem.inputs[1].shared)
        bias_stride = channels * (op.has_bias and not problem.inputs[2].shared)
        matrix = replace(matrix, bias=bias_of(op), weights_stride=weights_stride, bias_stride=bias_stride)
    return matrix, conversion


def bias_of(op: AnyConvolution) -> Input | None:
    """A constant bias is in the epilogue instead."""
    return Input(2) if isinstance(op, DynamicConvolution) and op.has_bias else None


def _has_layout(op: DynamicConvolution, layout: Shape) -> bool:
    wanted = zip(layout, strides_of(tuple(op.weight_shape[axis] for axis in layout)), strict=True)
    return all(op.weight_shape[axis] == 1 or op.weight_strides[axis] == stride for axis, stride in wanted)
