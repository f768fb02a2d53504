"""Weights in the layout that a kernel reads. Constants are laid out now, and run-time ones by a launch.

So are low-bit ones: just before their layer, a launch unpacks them into scratch that all layers share.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tflite_gpu_ops.backends.spec import Argument, Input, LaunchSpec, Scratch
from tflite_gpu_ops.ir.expr import Expr, select
from tflite_gpu_ops.ir.indexing import Shape, clipped, indices, offset_in, within
from tflite_gpu_ops.ir.operations import HWIO, OHWI, OIHW, Convolution, DynamicConvolution, Problem

from .fused import filling_launch, gathering_launch
from .matrix import Matrix
from .transpose import transpose_launch

AnyConvolution = Convolution | DynamicConvolution


def float_weights(op: AnyConvolution, problem: Problem, layout: Shape) -> tuple[Argument, list[LaunchSpec]]:
    if isinstance(op, Convolution) and op.weight_bits < 8:
        sizes = [op.stored.shape[axis] for axis in layout]
        places = dict(zip(layout, indices(sizes), strict=True))
        weight = op.weight_at(offset_in(op.stored.shape, [places[axis] for axis in OHWI]))
        return _unpacked(weight, sizes, op.stored.dtype, problem)
    if isinstance(op, Convolution):
        return op.weights.transpose(layout), []
    if op.has_layout(layout):
        return Input(1), []
    shape, strides = (tuple(values[axis] for axis in layout) for values in (op.weight_shape, op.weight_strides))
    converted = Scratch(math.prod(shape), problem.inputs[1].dtype, problem.inputs[1].shared)
    if layout == OHWI and converted.shared and op.has_layout(OIHW):  # each filter is an NCHW image
        return converted, [transpose_launch((1, *shape[1:]), Input(1), converted, to_nchw=False).for_samples(shape[0])]
    return converted, [gathering_launch(problem, 1, shape, strides, converted)]


def float_filters(op: AnyConvolution, problem: Problem, reads_nchw: bool) -> tuple[Argument, list[LaunchSpec], bool]:
    """One after the other. The flag says that they are OIHW, which suits NCHW images, and not OHWI."""
    is_oihw = reads_nchw and isinstance(op, DynamicConvolution) and op.has_layout(OIHW)
    return *float_weights(op, problem, OIHW if is_oihw else OHWI), is_oihw


def unpacked_bytes(op: Convolution, problem: Problem, padded: Shape) -> tuple[Argument, list[LaunchSpec]]:
    """Low-bit weights as int8 [groups, columns, depth]. Spare columns repeat the last, and the spare depth is zero."""
    columns, depth = op.window.out_channels // op.groups, math.prod(op.stored.shape[1:])
    group, column, along = indices(padded)
    place = offset_in((op.groups, columns, depth), (group, clipped(column, columns), clipped(along, depth)))
    return _unpacked(select(within(along, depth), op.weight_at(place), 0), padded, np.dtype(np.int8), problem)


def _unpacked(
    weight: Expr, shape: Sequence[int], dtype: np.dtype, problem: Problem
) -> tuple[Argument, list[LaunchSpec]]:
    whole = Scratch(math.prod(shape), dtype, shared=True)
    return whole, [filling_launch(problem, whole, offset_in(shape, indices(shape)), weight.cast(dtype))]


def float_matrix(op: AnyConvolution, problem: Problem, reads_nchw: bool = False) -> tuple[Matrix, list[LaunchSpec]]:
    """The matrix kernel reads OHWI, HWIO (as a batched matmul's right side comes), and OIHW beside NCHW images."""
    channels, depth = op.window.out_channels, op.window.taps * op.window.channels // op.groups
    is_hwio = isinstance(op, DynamicConvolution) and op.has_layout(HWIO) and not op.has_layout(OHWI)
    weights, conversion, is_oihw = (Input(1), [], False) if is_hwio else float_filters(op, problem, reads_nchw)
    strides = (1, channels) if is_hwio else (depth, 1)
    matrix = Matrix(weights, channels // op.groups, depth, *strides, has_taps_inside=is_oihw)
    if isinstance(op, DynamicConvolution):
        weights_stride = channels * depth * (not problem.inputs[1].shared)
        bias_stride = channels * (op.has_bias and not problem.inputs[2].shared)
        matrix = replace(matrix, bias=bias_of(op), weights_stride=weights_stride, bias_stride=bias_stride)
    return matrix, conversion


def bias_of(op: AnyConvolution) -> Input | None:
    """A constant bias is in the epilogue instead."""
    return Input(2) if isinstance(op, DynamicConvolution) and op.has_bias else None
