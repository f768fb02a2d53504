"""A torch.fx graph whose nodes know their shapes, and the operator of the file that they stand for."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ....ir.indexing import Shape
from ..writer import Proxy, Writer
from .ranges import range_of

# The batch size of the examples, which hold no data. It is a prime, so only sizes that hold the batch have this factor.
BATCH = 2**31 - 1


class Origin(NamedTuple):
    scope: tuple[str, ...] = ()  # the layer's name in the file, outermost part first
    is_quantized: bool = False  # so a clamp may be only the end of its result's range


class Draft(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.origin = Origin()
        self.tracer = _Tracer(self)

    def take(self, examples: list[torch.Tensor]) -> list[Proxy]:
        """The arguments. `examples` have the batch in front."""
        arguments = [self.proxy(self.graph.placeholder(f"input_{position}")) for position in range(len(examples))]
        for x, example in zip(arguments, examples, strict=True):
            x.node.meta.update(example=example, origin=self.origin)
        self.samples, self.device = arguments[0].size(0), arguments[0].device
        return arguments

    def give(self, results: list[Proxy]) -> None:
        self.graph.output(results[0].node if len(results) == 1 else tuple(x.node for x in results))
        self.prune()

    def prune(self) -> None:
        self.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))

    def member(self, node: fx.Node) -> Any:
        """The layer or the tensor that the node names, or None."""
        return getattr(self.root, str(node.target)) if node.op in ("call_module", "get_attr") else None


def shape_of(node: fx.Node) -> Shape:
    return tuple(node.meta["example"].shape)


def evaluated(node: fx.Node, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
    """The node's function or method, on other operands."""
    if isinstance(node.target, str):
        return getattr(arguments[0], node.target)(*arguments[1:], **named)
    return node.target(*arguments, **named)


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, draft: Draft) -> None:
        super().__init__(draft.graph)
        self._draft = draft

    def create_node(self, *arguments: Any, **named: Any) -> fx.Node:
        node = super().create_node(*arguments, **named)
        node.meta.update(example=self._example(node), origin=self._draft.origin, range=range_of(node))
        return node

    def _example(self, node: fx.Node) -> Any:
        arguments, named = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["example"])
        member = self._draft.member(node)
        match node.op:
            case "get_attr":
                return member.detach().to("meta")
            case "call_module":
                weights = {name: x.detach().to("meta") for name, x in member.named_parameters()}
                return torch.func.functional_call(member, weights, arguments)
        return evaluated(node, arguments, named)
