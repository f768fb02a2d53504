"""Padding, takes and bilinear resizing, as the torch operators that do each whole."""

import functools

import numpy as np
import torch
from torch.nn import functional

from ...ir.graph import Node
from ...ir.operations import Pad, Resize, Take
from .writer import Writer


def pad(w: Writer, op: Pad, node: Node) -> None:
    (x,), shape = node.inputs, node.output.shape
    on_images = x in w.images and x.shape[0] == shape[0]
    axes = (2, 1, 3) if on_images else reversed(range(len(shape)))
    pads = [count for n in axes for count in (op.before[n], shape[n] - x.shape[n] - op.before[n])]
    if on_images:
        return w.define_images(node.output, functional.pad(w.images[x], pads, value=op.fill), shape)
    w.define(node.output, functional.pad(w.rows(x), pads, value=op.fill), is_shaped=True)


def take(w: Writer, op: Take, node: Node) -> None:
    x = w.rows(node.inputs[0])
    for axis, places in op.places.items():
        x = x.index_select(axis + 1, w.constant(places))
    w.define(node.output, x, is_shaped=True)


def resize(w: Writer, op: Resize, node: Node) -> None:
    (x,), shape = node.inputs, node.output.shape
    for aligns in False, True:
        if all(_interpolates(x.shape[1 + n], op.tables[2 * n], op.tables[2 * n + 1], aligns) for n in (0, 1)):
            y = functional.interpolate(w.as_images(x, x.shape), shape[1:3], mode="bilinear", align_corners=aligns)
            return w.define_images(node.output, y, shape)
    rows, downs, columns, acrosses = (w.constant(table, is_learned=False) for table in op.tables)
    lines = [w.rows(x).index_select(2, rows[side]) * downs[side][:, None, None] for side in (0, 1)]
    terms = (line.index_select(3, columns[side]) * acrosses[side][:, None] for side in (0, 1) for line in lines)
    y = functools.reduce(torch.add, terms)
    w.define(node.output, y if x.dtype.kind == "f" else w.cast(y + 0.5, node.output), is_shaped=True)


def _interpolates(size: int, neighbours: np.ndarray, weights: np.ndarray, aligns: bool) -> bool:
    ramp = torch.arange(size, dtype=torch.float64)[None, None]
    places = functional.interpolate(ramp, weights.shape[1], mode="linear", align_corners=aligns)
    return np.allclose(places.flatten(), (neighbours * weights).sum(0), rtol=1e-6, atol=1e-6)
