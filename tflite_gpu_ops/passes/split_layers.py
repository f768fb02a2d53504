"""Turns convolutions of a tensor's slices, whose results are concatenated, into one convolution of the whole.

Its other weights are zeros. That spares the slices, and the stores that fill only part of a sector of memory.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..ir.channels import channel_slice, joined_epilogue
from ..ir.graph import Node
from ..ir.operations import Concat, Convolution, Problem
from .rewriting import Rewriter

_MOST_GROWTH = 2.5  # of a depthwise layer's taps
_MOST_PRODUCTS = 256  # of a dense layer for each byte that it moves; with more, memory no longer bounds it


def split_layers_into_one(supports: Callable[[Problem], object], r: Rewriter, node: Node) -> Node | None:
    if not (isinstance(node.operation, Concat) and node.operation.axis == 3 == len(node.output.shape) - 1):
        return None
    layers: list[Convolution] = []
    slices: list[Node] = []
    operators, start = list[str](), 0
    for y in node.inputs:
        if not ((part := r.producer(y)) and r.is_private(y) and isinstance(op := part.operation, Convolution)):
            return None
        if (op.window.input_shape, op.window.output_shape) != (part.inputs[0].shape, y.shape) or op.weight_bits < 8:
            return None
        if not (cut := r.producer(part.inputs[0])) or channel_slice(cut) != start:
            return None
        layers.append(op)
        slices.append(cut)
        operators += cut.operators + part.operators
        start += op.window.channels
    x = slices[0].inputs[0]
    if x.shape[-1] != start or any(cut.inputs[0] is not x for cut in slices) or not (layer := _joined(layers)):
        return None
    merged = Node(layer, (x,), node.outputs, (*operators, *node.operators))
    return merged if merged.problem and supports(merged.problem) == "cuda" else None


def _joined(layers: Sequence[Convolution]) -> Convolution | None:
    windows, is_depthwise = [op.window for op in layers], layers[0].is_depthwise
    forms = {(*each.input_shape[:3], each.stride_y, each.stride_x) for each in windows}
    if len(forms) > 1 or any(op.zero_point != layers[0].zero_point for op in layers):
        return None
    for op, own in zip(layers, windows, strict=True):
        fits = op.groups == own.channels == own.out_channels if is_depthwise else op.groups == 1
        if not fits or own.dilation_y * own.dilation_x > 1:
            return None
    top, left = max(each.pad_top for each in windows), max(each.pad_left for each in windows)
    window = replace(
        windows[0],
        channels=sum(each.channels for each in windows),
        out_channels=sum(each.out_channels for each in windows),
        kernel_height=max(top - each.pad_top + each.kernel_height for each in windows),
        kernel_width=max(left - each.pad_left + each.kernel_width for each in windows),
        pad_top=top,
        pad_left=left,
    )
    depth = 1 if is_depthwise else window.channels
    if is_depthwise:
        most = _MOST_GROWTH * sum(op.stored.size for op in layers)
    else:
        most = _MOST_PRODUCTS * (window.channels + window.out_channels)
    if window.out_channels * window.taps * depth > most:
        return None
    if not (epilogue := joined_epilogue([op.epilogue for op in layers], [each.out_channels for each in windows])):
        return None
    firsts = itertools.accumulate((0 if is_depthwise else each.channels for each in windows), initial=0)
    filters = []
    for op, first in zip(layers, firsts, strict=False):
        before = np.array([top - op.window.pad_top, left - op.window.pad_left, first])
        after = np.array([window.kernel_height, window.kernel_width, depth]) - before - op.stored.shape[1:]
        filters.append(np.pad(op.weights, [(0, 0), *zip(before, after, strict=True)]))
    return Convolution(window, np.concatenate(filters), layers[0].zero_point, epilogue)
