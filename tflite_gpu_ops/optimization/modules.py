"""What an optimized model is made of. Only a call shows types and shapes, so each gives way to torch where it must."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from .. import nn, ops
from ..ops.arguments import FLOATS

Tensor = torch.Tensor
_ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "relu6": functional.relu6,
    "relu_n1_to_1": functional.hardtanh,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def _is_plain(x: Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_quantized or x.is_nested)


class Softmax(nn._Frozen):
    def __init__(self, dim: int, activation: str | None) -> None:
        super().__init__()
        self.dim, self.activation = dim, activation

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype in FLOATS and _is_plain(x):
            return ops.softmax(x, self.dim, activation=self.activation)
        return _ACTIVATIONS[self.activation](x.softmax(self.dim))


class Cat(nn._Frozen):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, tensors: Sequence[Tensor]) -> Tensor:
        is_served = all(x.dtype == tensors[0].dtype and _is_plain(x) for x in tensors)
        return ops.cat(tensors, self.dim) if is_served else torch.cat(list(tensors), self.dim)


class TwoLinears(nn.FCFCAdd):
    def forward(self, x0: Tensor, x1: Tensor) -> Tensor:
        if x0.shape[:-1] == x1.shape[:-1]:
            return super().forward(x0, x1)
        total = functional.linear(x0, self.w0, self.b0) + functional.linear(x1, self.w1, self.b1)
        return _ACTIVATIONS[self.activation](total)


class Rewritten(nn._Frozen):
    """A module's graph, for calls like the one that was traced. The original serves other calls, and attributes."""

    def __init__(self, graph_module: torch.fx.GraphModule, original: torch.nn.Module) -> None:
        super().__init__()
        self.graph_module, self.original = graph_module, original
        self.arity = sum(node.op == "placeholder" for node in graph_module.graph.nodes)

    def forward(self, *arguments: Any, **named: Any) -> Any:
        is_traced = not named and len(arguments) == self.arity and all(isinstance(x, Tensor) for x in arguments)
        return (self.graph_module if is_traced else self.original)(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        modules = vars(self).get("_modules", {})
        if name in modules or name.startswith("__") or "original" not in modules:
            return super().__getattr__(name)
        return getattr(modules["original"], name)


class RewrittenSequence(Rewritten):
    original: Any

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[torch.nn.Module]:
        return iter(self.original)

    def __getitem__(self, index: int | slice) -> torch.nn.Module:
        return self.original[index]
