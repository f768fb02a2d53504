"""A converted module's arguments and results."""

import builtins
import keyword
from collections.abc import Sequence

import torch
from torch import fx

from ...ir.graph import Graph
from ...ir.indexing import Shape
from .steps import translate
from .writer import Writer

_TAKEN = {
    *dir(builtins),
    *keyword.kwlist,
    *("self", "torch", "inf", "nan", "device", "pytree", "fx_pytree", "NoneType"),
}


def module_of(graph: Graph, keywords: Sequence[str], has_shorthand: bool) -> fx.GraphModule:
    """The batch is whatever axes the first input has in front of a sample's. Other inputs broadcast to it."""
    w = Writer()
    names = _parameters(keywords)
    arguments = [w.proxy(w.graph.placeholder(name)) for name in names]

    def own(shape: Shape) -> Shape:
        return shape[1:] if has_shorthand else shape

    rank = len(own(graph.inputs[0].shape))
    lead = arguments[0].shape[:-rank] if rank else arguments[0].shape
    for name, x, value in zip(names, arguments, graph.inputs, strict=True):
        if shape := own(value.shape):
            torch._assert(x.shape[-len(shape) :] == shape, f"the shape of {name} must end in {list(shape)}")
        x = x if value is graph.inputs[0] else x.expand(lead + shape)
        w.define(value, x if value.dtype == "float32" else w.cast(x, value))
    w.samples, w.device = w.rows(graph.inputs[0]).size(0), arguments[0].device
    for node in graph.nodes:
        translate(w, node)
    results = [w.rows(value).reshape(lead + own(value.shape)).node for value in graph.outputs]
    w.graph.output(results[0] if len(results) == 1 else tuple(results))
    w.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or node.target is torch._assert)
    module = fx.GraphModule(w.root, w.graph, "TFLiteNetwork")
    module.meta["sample_shapes"] = [own(value.shape) for value in graph.inputs]
    return module


def _parameters(keywords: Sequence[str]) -> Sequence[str]:
    """The inputs' own names if all can serve. Otherwise they are numbered, and no input gets another's name."""
    if _are_parameters(keywords):
        return keywords
    prefix = "x"
    while any(f"{prefix}{position}" in keywords for position in range(len(keywords))):
        prefix += "x"
    return [f"{prefix}{position}" for position in range(len(keywords))]


def _are_parameters(names: Sequence[str]) -> bool:
    """torch.fx copies a parameter such as `A` to a variable `a`, which must not overwrite another name."""
    if len({*names}) < len(names) or not all(name.isascii() and name.isidentifier() for name in names):
        return False
    graph = fx.Graph()
    aliases = {alias for name in names if (alias := graph.placeholder(name).name) != name}
    return aliases.isdisjoint(names) and _TAKEN.isdisjoint({*names, *aliases})
