"""Convolutions, matrix products and pooling, up to their activations. Each also says whether its result is NCHW."""

import numpy as np
import torch
from torch.nn import functional

from ...ir.graph import Node
from ...ir.indexing import Shape
from ...ir.operations import Convolution, DynamicConvolution, Pool, Window
from .writer import Proxy, Writer


def convolution(w: Writer, op: Convolution, node: Node) -> tuple[Proxy, bool]:
    window, (x,) = op.window, node.inputs
    if window.height == window.width == window.taps == op.groups == 1 and window.is_pointwise:
        linear = torch.nn.Linear(window.channels, window.out_channels, device="meta")
        return w.layer(
            filled(linear, op.weights[:, 0, 0], op.epilogue.bias), w.rows(x).reshape(-1, window.channels)
        ), False
    images, padding = _padded_or_padding(w.as_images(x, window.input_shape), window)
    geometry = _kernel(window), _stride(window), padding, _dilation(window), op.groups
    layer = torch.nn.Conv2d(window.channels, window.out_channels, *geometry, device="meta")
    return w.layer(filled(layer, op.weights.transpose(0, 3, 1, 2), op.epilogue.bias), images), True


def dynamic_convolution(w: Writer, op: DynamicConvolution, node: Node) -> tuple[Proxy, bool]:
    """A product of each place's patch, since the weights may differ by sample."""
    window, (x, weights, bias) = op.window, node.inputs
    patches, width = w.rows(x), window.out_channels // op.groups
    if not window.is_pointwise:
        patches = _padded(w.as_images(x, window.input_shape), window)
        for axis, size, stride, dilation in zip(
            (2, 3), _kernel(window), _stride(window), _dilation(window), strict=True
        ):
            patches = patches.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        patches = patches.unflatten(1, (op.groups, -1)).permute(0, 3, 4, 1, 5, 6, 2)
    depth = weights.operand.size // window.out_channels
    patches = patches.reshape(-1, window.places, op.groups, depth).transpose(1, 2)
    matrices = w.rows(weights) if weights.constant is None else w.constant(weights.constant)
    y = (patches @ matrices.reshape(-1, op.groups, width, depth).transpose(2, 3)).transpose(1, 2)
    if bias.constant is None or bias.constant.any():
        terms = w.rows(bias) if bias.constant is None else w.constant(bias.constant)
        y = y + terms.reshape(-1, 1, op.groups, width)
    return y, False


def pool(w: Writer, op: Pool, node: Node) -> tuple[Proxy, bool]:
    window, geometry = op.window, (_kernel(op.window), _stride(op.window))
    x = _padded(w.as_images(node.inputs[0], window.input_shape), window, 0 if op.average else -torch.inf)
    if not op.average:
        return functional.max_pool2d(x, *geometry), True
    inside = functional.avg_pool2d(_padded(torch.ones(1, window.height, window.width), window), *geometry)
    x = functional.avg_pool2d(x, *geometry)
    return x / w.constant(inside.numpy(), is_learned=False) if any(window.pads) else x, True


def filled(layer: torch.nn.Module, weights: np.ndarray, bias: np.ndarray | None) -> torch.nn.Module:
    layer.weight, layer.bias = (torch.nn.Parameter(torch.from_numpy(np.array(x, order="C"))) for x in (weights, bias))
    return layer


def _padded(x: Proxy, window: Window, fill: float = 0) -> Proxy:
    """The far sides are cropped where the windows stop short of them."""
    pads = window.pad_left, _far_sides(window)[1], window.pad_top, _far_sides(window)[0]
    return functional.pad(x, pads, value=fill) if any(pads) else x


def _padded_or_padding(x: Proxy, window: Window) -> tuple[Proxy, tuple[int, int]]:
    """A layer pads both sides alike, which serves if that adds no window."""
    near = window.pad_top, window.pad_left
    if all(0 <= pad - far < stride for pad, far, stride in zip(near, _far_sides(window), _stride(window), strict=True)):
        return x, near
    return _padded(x, window), (0, 0)


def _far_sides(window: Window) -> Shape:
    sides = window.output_shape[1:3], _stride(window), _kernel(window), _dilation(window), window.input_shape[1:3]
    return tuple(
        (out - 1) * stride + (kernel - 1) * dilation + 1 - size - pad
        for out, stride, kernel, dilation, size, pad in zip(*sides, window.pads[::2], strict=True)
    )


def _kernel(window: Window) -> tuple[int, int]:
    return window.kernel_height, window.kernel_width


def _stride(window: Window) -> tuple[int, int]:
    return window.stride_y, window.stride_x


def _dilation(window: Window) -> tuple[int, int]:
    return window.dilation_y, window.dilation_x
