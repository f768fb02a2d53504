"""Operators that torch has under a name, but whose steps spell out indices or LiteRT's way with NaN.

Each function gives the result with the samples in front. With None, the operator's steps stand.
"""

import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ....importer.builder import ACTIVATIONS
from ....importer.context import Visit
from ....importer.lowerings.custom import custom_name
from ....importer.lowerings.window import leading_padding
from ....importer.schema.model_generated import MirrorPadMode, Padding
from ....ir.graph import Value
from ....ir.indexing import Shape, strides_of
from ..expressions import clamped
from ..windows import filled
from ..writer import Proxy, Writer

Function = Callable[[Writer, Visit], Proxy | None]
_FUNCTIONS: dict[str, Function] = {}


def respell(w: Writer, visit: Visit) -> None:
    """Defines the operator's result anew, once its steps are written."""
    function, values = _FUNCTIONS.get(visit.operator.name), [x for x in (*visit.inputs, *visit.outputs) if x]
    if not function or any(x.dtype == np.float16 or not x.operand.size for x in values):
        return
    if (y := function(w, visit)) is None:
        return
    activation = ACTIVATIONS.get(visit.operator.options.get("FusedActivationFunction", 0))
    bounds = visit.subgraph.tensors[visit.operator.outputs[0]].bounds or activation
    w.images.pop(visit.outputs[0], None)
    w.define(visit.outputs[0], clamped(y, *(float(np.float32(end)) for end in bounds)) if bounds else y)


def _spells(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _integers(visit: Visit, position: int) -> list[int]:
    return np.ravel(np.asarray(visit.input(position).constant)).tolist()


def _axes(visit: Visit) -> list[int]:
    return sorted({axis % len(visit.input(0).shape) + 1 for axis in _integers(visit, 1)})


def _broadcast(w: Writer, x: Value, shape: Shape) -> Proxy:
    if x.constant is not None:
        return w.constant(x.constant)
    return w.rows(x).reshape(-1, *(1,) * (len(shape) - len(x.shape)), *x.shape)


def _on_images(w: Writer, x: Value, function: Callable[[Proxy], Proxy]) -> Proxy:
    return function(w.as_images(x, x.shape)).permute(0, 2, 3, 1)


@_spells("ARG_MAX", "ARG_MIN")
def _arg_extreme(w: Writer, visit: Visit) -> Proxy:
    x = w.rows(visit.input(0))
    x = x.to(torch.int32) if visit.input(0).dtype == bool else x
    search = x.argmax if visit.operator.name == "ARG_MAX" else x.argmin
    return w.cast(search(*_axes(visit), True), visit.outputs[0])


@_spells("REDUCE_MAX", "REDUCE_MIN")
def _extreme(w: Writer, visit: Visit) -> Proxy | None:
    x = w.rows(visit.input(0))
    if not visit.input(0).shape or not _axes(visit):
        return None
    return (x.amax if visit.operator.name == "REDUCE_MAX" else x.amin)(_axes(visit), True)


@_spells("MAXIMUM", "MINIMUM")
def _extremum(w: Writer, visit: Visit) -> Proxy:
    x, y = sorted((visit.input(0), visit.input(1)), key=lambda value: value.constant is not None)
    is_maximum = visit.operator.name == "MAXIMUM"
    if y.constant is not None and y.constant.size == 1 and y.dtype.kind == "f":
        bound = y.constant.item()
        return clamped(w.rows(x), bound, math.inf) if is_maximum else w.rows(x).clamp(max=bound)
    operands = (_broadcast(w, value, visit.outputs[0].shape) for value in (x, y))
    return (torch.maximum if is_maximum else torch.minimum)(*operands)


@_spells("LEAKY_RELU")
def _leaky_relu(w: Writer, visit: Visit) -> Proxy:
    return functional.leaky_relu(w.rows(visit.input(0)), visit.operator.options.get("Alpha", 0.0))


@_spells("PRELU")
def _prelu(w: Writer, visit: Visit) -> Proxy | None:
    x, slopes = visit.input(0), visit.input(1).constant
    if slopes is None or len(x.shape) != 4 or not slopes.shape[-1:] == (slopes.size,) == x.shape[3:]:
        return None
    layer = nn.PReLU(slopes.size)
    layer.weight = nn.Parameter(torch.tensor(slopes.ravel()))
    return _on_images(w, x, lambda images: w.layer(layer, images))


@_spells("LOG_SOFTMAX")
def _log_softmax(w: Writer, visit: Visit) -> Proxy | None:
    return torch.log_softmax(w.rows(visit.input(0)), -1) if visit.input(0).shape else None


@_spells("L2_NORMALIZATION")
def _l2_normalization(w: Writer, visit: Visit) -> Proxy | None:
    x = visit.input(0)
    if not x.shape:
        return None
    rows = w.rows(x).reshape(-1, *(size for size in x.shape[:-1] if size > 1), x.shape[-1])
    return functional.normalize(rows, dim=-1, eps=1e-6)


@_spells("RFFT2D")
def _rfft_2d(w: Writer, visit: Visit) -> Proxy:
    return torch.fft.rfft2(w.rows(visit.input(0)), tuple(_integers(visit, 1)))


@_spells("EMBEDDING_LOOKUP")
def _embedding_lookup(w: Writer, visit: Visit) -> Proxy | None:
    return _embedded(w, visit.input(1), visit.input(0))


@_spells("GATHER")
def _gather(w: Writer, visit: Visit) -> Proxy | None:
    x, picks, options = visit.input(0), visit.input(1), visit.operator.options
    axis = options.get("Axis", 0) % len(x.shape)
    if options.get("BatchDims"):
        return None
    if picks.constant is not None:
        return _picked(w, w.rows(x), axis + 1, picks.constant)
    if axis == 0 and (rows := _embedded(w, x, picks)) is not None:
        return rows
    return _gathered(w, x, axis, axis + 1, w.rows(picks).reshape(-1, picks.operand.size))


@_spells("GATHER_ND")
def _gather_nd(w: Writer, visit: Visit) -> Proxy | None:
    x, picks = visit.input(0), visit.input(1)
    depth = picks.shape[-1]
    if not depth:
        return None
    strides = np.array(strides_of(x.shape[:depth]))
    if picks.constant is not None:
        return _picked(
            w, w.rows(x).reshape(-1, math.prod(x.shape[:depth]), *x.shape[depth:]), 1, picks.constant @ strides
        )
    places = (w.rows(picks).reshape(-1, picks.operand.size // depth, depth) * w.constant(strides)).sum(-1, True)
    return _gathered(w, x, 0, depth, places.squeeze(-1))


def _gathered(w: Writer, x: Value, start: int, stop: int, places: Proxy) -> Proxy:
    """Each sample has its own `places` in the axes from `start` to `stop`."""
    outer, inner = ([size for size in sizes if size > 1] for sizes in (x.shape[:start], x.shape[stop:]))
    places = places.to(torch.int64).reshape(w.samples, *(1 for _ in outer), -1, *(1 for _ in inner))
    rows = w.rows(x).reshape(-1, *outer, math.prod(x.shape[start:stop]), *inner)
    return rows.gather(1 + len(outer), places.expand(-1, *outer, -1, *inner))


def _embedded(w: Writer, table: Value, picks: Value) -> Proxy | None:
    if table.constant is None or table.dtype != np.float32 or picks.dtype.itemsize < 4:
        return None
    layer = nn.Embedding.from_pretrained(torch.tensor(table.constant.reshape(table.shape[0], -1)), freeze=False)
    return w.layer(layer, w.rows(picks).reshape(-1, *(size for size in picks.shape if size > 1)))


def _picked(w: Writer, x: Proxy, axis: int, places: np.ndarray) -> Proxy:
    places = places.ravel().astype(np.int64)
    if (np.diff(places) == 1).all():
        return x[(*(slice(None),) * axis, slice(int(places[0]), int(places[-1]) + 1))]
    return x.index_select(axis, w.constant(places))


@_spells("DYNAMIC_UPDATE_SLICE")
def _dynamic_update_slice(w: Writer, visit: Visit) -> Proxy | None:
    """Along one axis, as a decoder's cache is updated. Each sample has its own start."""
    x, update, starts = map(visit.input, range(3))
    axes = [axis for axis, size in enumerate(x.shape) if size != update.shape[axis]]
    if len(axes) != 1:
        return None
    (axis,) = axes
    length, outer, inner = (
        update.shape[axis],
        *([n for n in sizes if n > 1] for sizes in (x.shape[:axis], x.shape[axis + 1 :])),
    )
    start = w.rows(starts)[:, axis : axis + 1].clamp(0, x.shape[axis] - length)
    places = start + torch.arange(length, device=w.device) if length > 1 else start.to(torch.int64)
    places = places.reshape(-1, *(1 for _ in outer), length, *(1 for _ in inner)).expand(-1, *outer, length, *inner)
    cache, part = (w.rows(y).reshape(-1, *outer, y.shape[axis], *inner) for y in (x, update))
    return cache.scatter(1 + len(outer), places, part)


@_spells("MIRROR_PAD")
def _mirror_pad(w: Writer, visit: Visit) -> Proxy | None:
    match _integers(visit, 1):
        case [0, 0, top, bottom, left, right, 0, 0] if visit.operator.options.get("Mode", 0) == MirrorPadMode.REFLECT:
            return _on_images(w, visit.input(0), lambda x: functional.pad(x, (left, right, top, bottom), "reflect"))
    return None


@_spells("RESIZE_NEAREST_NEIGHBOR")
def _resize_nearest_neighbor(w: Writer, visit: Visit) -> Proxy | None:
    """By powers of two, where every library picks the same pixels."""
    x, size = visit.input(0), visit.outputs[0].shape[1:3]
    factors = tuple(new / old for new, old in zip(size, x.shape[1:3], strict=True))
    is_exact = all(factor >= 1 and math.log2(factor).is_integer() for factor in factors)
    if not is_exact or x.dtype != np.float32 or visit.operator.options.get("AlignCorners"):
        return None
    return _on_images(w, x, lambda images: functional.interpolate(images, scale_factor=factors))


@_spells("TRANSPOSE_CONV")
def _transpose_conv(w: Writer, visit: Visit) -> Proxy | None:
    options, has_bias = visit.operator.options, max(visit.operator.inputs[3:], default=-1) >= 0
    bias = visit.input(3).constant if has_bias else np.zeros(visit.outputs[0].shape[3], np.float32)
    return _transposed(w, visit, visit.input(2), bias, (options["StrideH"], options["StrideW"]), options["Padding"])


@_spells(custom_name("Convolution2DTransposeBias"))
def _convolution_transpose_bias(w: Writer, visit: Visit) -> Proxy | None:
    mode, across, down = struct.unpack_from("<3i", visit.operator.custom_options)
    padding = Padding.SAME if mode == 1 else Padding.VALID
    return _transposed(w, visit, visit.input(0), visit.input(2).constant, (down, across), padding)


def _transposed(
    w: Writer, visit: Visit, x: Value, bias: np.ndarray | None, stride: Shape, padding: int
) -> Proxy | None:
    weights, size = visit.input(1).constant, visit.outputs[0].shape[1:3]
    if weights is None or bias is None:
        return None
    kernel, steps = np.array(weights.shape[1:3]), np.array(stride)
    crops = np.array([leading_padding(*axis, padding) for axis in zip(size, weights.shape[1:3], stride, strict=True)])
    missing = size - ((np.array(x.shape[1:3]) - 1) * steps + kernel - 2 * crops)
    if (missing >= steps).any():
        return None
    geometry: list[Any] = [tuple(pair.tolist()) for pair in (kernel, steps, crops, missing.clip(0))]
    with torch.device("meta"):
        layer = nn.ConvTranspose2d(x.shape[3], weights.shape[0], *geometry)
    filled(layer, weights.transpose(3, 0, 1, 2), bias.ravel())
    return _on_images(w, x, lambda images: w.layer(layer, images)[:, :, : size[0], : size[1]])
