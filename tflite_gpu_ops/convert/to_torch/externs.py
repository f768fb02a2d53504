"""An extern step is a function of one sample. It is batched, and the operators that it runs are written out."""

from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from ...backends.reference.detection import as_extern
from ...backends.reference.extern import batched
from ...importer.checks import require
from ...ir.graph import Node
from ...ir.operations import Detection, Extern
from ...tensors import torch_dtype
from .expressions import LARGEST
from .writer import Proxy, Writer

# Any size that differs between the two recordings follows the batch. Symbolic sizes would not survive vmap's rules.
_BATCHES = 3, 5
_aten = torch.ops.aten
# Strides were those of the recording, so a view may have to copy.
_REPLACED = dict.fromkeys((_aten.view.default, _aten._unsafe_view.default), _aten.reshape.default)


def extern(w: Writer, op: Extern | Detection, node: Node) -> None:
    op = as_extern(op) if isinstance(op, Detection) else op
    what = "a registered custom operator" if op.name.startswith("custom") else f"{op.name.upper()}, run on the host,"
    require(not op.is_foreign, f"{what} does not convert")
    is_learned = len(node.outputs) == 1
    inputs = [w.rows(x) if x.constant is None else w.constant(x.constant, is_learned) for x in node.inputs]
    first, second = (_recorded(op, node, samples) for samples in _BATCHES)
    for y, result in zip(node.outputs, _written(w, first, second, inputs), strict=True):
        w.define(y, result, is_shaped=True)


def _recorded(op: Extern, node: Node, samples: int) -> fx.GraphModule:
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
