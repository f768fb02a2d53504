"""A converted module's arguments and results."""

import builtins
import keyword
from collections.abc import Sequence

import torch
from torch import fx

from .network import Network
from .steps import translate
from .writer import Writer

_TAKEN = {
    *dir(builtins),
    *keyword.kwlist,
    *("self", "torch", "inf", "nan", "device", "pytree", "fx_pytree", "NoneType"),
}


def module_of(network: Network) -> fx.GraphModule:
    """The batch is whatever axes the first input has in front of a sample's. Other inputs broadcast to it."""
    w, graph = Writer(), network.graph
    names = _parameters(network.input_names)
    arguments = [w.proxy(w.graph.placeholder(name)) for name in names]
    rank = len(network.sample_shape(graph.inputs[0]))
    lead = arguments[0].shape[:-rank] if rank else arguments[0].shape
    for name, x, value in zip(names, arguments, graph.inputs, strict=True):
        if shape := network.sample_shape(value):
            torch._assert(x.shape[-len(shape) :] == shape, f"the shape of {name} must end in {list(shape)}")
        x = x if value is graph.inputs[0] else x.expand(lead + shape)
        x = x.movedim(-3, -1) if value in network.channels_first else x
        w.define(value, x if value.dtype == "float32" else w.cast(x, value))
    w.samples, w.device = w.rows(graph.inputs[0]).size(0), arguments[0].device
    for node in graph.nodes:
        translate(w, node)
    results = []
    for value in graph.outputs:
        y = w.rows(value).reshape(lead + network.graph_shape(value))
        results.append((y.movedim(-1, -3) if value in network.channels_first else y).node)
    w.graph.output(results[0] if len(results) == 1 else tuple(results))
    w.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or node.target is torch._assert)
    module = fx.GraphModule(w.root, w.graph, "TFLiteNetwork")
    module.meta["sample_shapes"] = list(map(network.sample_shape, graph.inputs))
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
