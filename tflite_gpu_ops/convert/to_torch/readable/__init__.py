"""A network as a person would write it, for source and for ONNX.

The steps are written out as for `to_torch`. Then their reshapes cancel, runs of arithmetic take torch's names for
them, and layers take the file's.
"""

import operator
from collections import Counter
from typing import Any

import torch
from torch import fx, nn

from ....importer.context import Visit
from ....ir.graph import Value
from ....tensors import torch_dtype
from ..network import Network
from ..steps import translate
from .draft import BATCH, Draft, Origin
from .layout import laid_out
from .names import distinct, scopes_of, shortened
from .operators import respell
from .patterns import ARITHMETIC, LAYERS, rewrite

_KINDS = {nn.Conv2d: "conv", nn.ConvTranspose2d: "deconv", nn.Linear: "fc", nn.LayerNorm: "norm", nn.RMSNorm: "norm"}
_WITH_BIAS = nn.Conv2d, nn.ConvTranspose2d, nn.Linear  # the importer gives zeros to those that have none
_ROLES: dict[Any, str] = {operator.add: "bias", operator.mul: "scale", nn.functional.linear: "weight"}


def readable_module(network: Network) -> fx.GraphModule:
    """Each input and output has the batch in front. Its nodes keep their examples, which have the batch size BATCH."""
    draft = laid_out(_drafted(network))
    rewrite(draft, ARITHMETIC)
    draft = laid_out(draft)
    rewrite(draft, LAYERS)
    return fx.GraphModule(_named_members(draft), draft.graph).eval()


def _drafted(network: Network) -> Draft:
    graph, draft = network.graph, Draft()
    examples = [
        torch.empty(BATCH, *network.sample_shape(x), dtype=torch_dtype(x.dtype), device="meta") for x in graph.inputs
    ]
    for value, x in zip(graph.inputs, draft.take(examples), strict=True):
        draft.define(value, x.movedim(-3, -1) if value in network.channels_first else x)
    # A called subgraph's operators come before their caller, and so are the ones that stand.
    writers = {y: visit for visit in reversed(network.visits) for y in visit.outputs}
    scopes = scopes_of(network.visits)
    for node, visit in zip(graph.nodes, _visits_of_nodes(network, writers), strict=True):
        draft.origin = Origin(
            scopes[visit.operator], any(visit.subgraph.tensors[y].bounds for y in visit.operator.outputs)
        )
        translate(draft, node)
        if node.output in visit.outputs:
            respell(draft, visit)
    results = [draft.rows(y).reshape(draft.samples, *network.graph_shape(y)) for y in graph.outputs]
    moves = (y in network.channels_first for y in graph.outputs)
    draft.give([x.movedim(-1, -3) if move else x for x, move in zip(results, moves, strict=True)])
    return draft


def _visits_of_nodes(network: Network, writers: dict[Value, Visit]) -> list[Visit]:
    """An operator's steps come together, and end in its result."""
    visits: list[Visit] = []
    for node in reversed(network.graph.nodes):
        visits.append(next((writers[y] for y in node.outputs if y in writers), None) or visits[-1])
    return visits[::-1]


def _named_members(draft: Draft) -> nn.Module:
    """A module of the layers and tensors that are still used. The nodes get their new names."""
    nodes = [node for node in draft.graph.nodes if draft.member(node) is not None]
    numbers, names = Counter[str](), []
    for node, name in zip(nodes, shortened([node.meta["origin"].scope for node in nodes]), strict=True):
        member = draft.member(node)
        if node.op == "get_attr":
            kind = _ROLES.get(next(iter(node.users)).target, "constant")
            name = name and f"{name}_{kind}"
        else:
            kind = _KINDS.get(type(member), type(member).__name__.lower())
        numbers[kind] += not name
        names.append(name if name[:1].isalpha() else f"{kind}_{name}" if name else f"{kind}{numbers[kind]}")
    root = nn.Module()
    taken = dir(fx.GraphModule(root, fx.Graph()))
    for node, name in zip(nodes, distinct(names, taken), strict=True):
        member = draft.member(node)
        if type(member) in _WITH_BIAS and not member.bias.any():
            member.bias = None
        (setattr if isinstance(member, nn.Module | nn.Parameter) else nn.Module.register_buffer)(root, name, member)
        node.target = name
    return root
