"""A formula is a function of one sample. It is batched, and the torch operators that it then runs are written out."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from ...backends.reference.formula import batched
from ...importer.checks import require
from ...ir.graph import Node
from ...ir.meanings import Arithmetic, Bilinear, Padding
from ...ir.operations import Formula
from ...tensors import torch_dtype
from .writer import Proxy, Writer

# Any size that differs between the two recordings follows the batch. Symbolic sizes would not survive vmap's rules.
_BATCHES = 3, 5
LARGEST = float(np.finfo(np.float32).max)
_aten = torch.ops.aten
# Strides were those of the recording, so a view may have to copy.
_REPLACED = dict.fromkeys((_aten.view.default, _aten._unsafe_view.default), _aten.reshape.default)


def formula(w: Writer, op: Formula, node: Node) -> None:
    require(not op.is_foreign, "a registered custom operator does not convert")
    if (images := _on_images(w, op, node)) is not None:
        return w.define_images(node.output, images, node.output.shape)
    is_learned = not (op.parts or isinstance(op.meaning, Bilinear))
    inputs = [w.rows(x) if x.constant is None else w.constant(x.constant, is_learned) for x in node.inputs]
    first, second = (_recorded(op, node, samples) for samples in _BATCHES)
    results = _written(w, first, second, inputs)
    if op.parts:
        offsets = itertools.accumulate((part.nbytes for part in op.parts), initial=0)
        w.parts[node.output] = dict(zip(offsets, results, strict=False))
    else:
        w.define(node.output, results[0], is_shaped=True)


def _on_images(w: Writer, op: Formula, node: Node) -> Proxy:
    """What has a shorter form in NCHW."""
    x, shape = node.inputs[0], node.output.shape
    match op.meaning:
        case Arithmetic() if all(x in w.images and x.shape[0] == shape[0] for x in node.inputs):
            inputs = [w.images[x] for x in node.inputs]
            examples = [torch.ones(2, 2, 2, 2, dtype=torch_dtype(x.dtype)) for x in node.inputs]
            recording = make_fx(lambda *xs: [op.function(*xs)])(*examples)
            return _written(w, recording, recording, inputs)[0]
        case Padding(before, fill) if x in w.images and x.shape[0] == shape[0]:
            pads = [pad for n in (2, 1, 3) for pad in (before[n], shape[n] - x.shape[n] - before[n])]
            return functional.pad(w.images[x], pads, value=fill)
        case Bilinear(tables):
            for aligns in False, True:
                if all(_interpolates(x.shape[1 + n], tables[2 * n], tables[2 * n + 1], aligns) for n in (0, 1)):
                    images = w.as_images(x, x.shape)
                    return functional.interpolate(images, shape[1:3], mode="bilinear", align_corners=aligns)
    return None


def _interpolates(size: int, neighbours: np.ndarray, weights: np.ndarray, aligns: bool) -> bool:
    ramp = torch.arange(size, dtype=torch.float64)[None, None]
    places = functional.interpolate(ramp, weights.shape[1], mode="linear", align_corners=aligns)
    return np.allclose(places.flatten(), (neighbours * weights).sum(0), rtol=1e-6, atol=1e-6)


def _recorded(op: Formula, node: Node, samples: int) -> fx.GraphModule:
    assert node.problem is not None
    shapes = (x.shape if x.constant is not None else (samples, *x.shape) for x in node.inputs)
    examples = [torch.empty(shape, dtype=torch_dtype(x.dtype)) for shape, x in zip(shapes, node.inputs, strict=True)]
    function = batched(op, node.problem)
    return make_fx(lambda *xs: function(*xs), tracing_mode="fake")(*examples)


def _written(w: Writer, first: fx.GraphModule, second: fx.GraphModule, inputs: list[Proxy]) -> list[Proxy]:
    known: dict[fx.Node, Proxy] = dict(zip(first.graph.nodes, inputs, strict=False))

    def merged(a: Any, b: Any) -> Any:
        match a:
            case fx.Node():
                return known[a]
            case list() | tuple():
                return list(map(merged, a, b))
            case dict():
                return {name: merged(x, b[name]) for name, x in a.items()}
            case torch.device():
                return w.device
            case int() if a != b:
                slope = (b - a) // (_BATCHES[1] - _BATCHES[0])
                return w.samples * slope + (a - slope * _BATCHES[0])
        return a

    for a, b in zip(first.graph.nodes, second.graph.nodes, strict=True):
        if a.op == "get_attr":
            known[a] = w.constant(getattr(first, a.target).numpy(), is_learned=False)
        elif a.op == "call_function":
            arguments, named = tuple(merged(a.args, b.args)), merged(a.kwargs, b.kwargs)
            if a.target == _aten.clamp.default:  # float32's own limits would not survive `half()`
                arguments = tuple(x * np.inf if isinstance(x, float) and abs(x) >= LARGEST else x for x in arguments)
            known[a] = w.samples.tracer.create_proxy(a.op, _REPLACED.get(a.target, a.target), arguments, named)
    return merged(a.args[0], b.args[0])
