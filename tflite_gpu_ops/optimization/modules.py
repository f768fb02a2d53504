"""What the first release's optimized models are made of. Only unpickling makes these."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from .. import nn
from ..convert.optimize import fused
from ..convert.optimize.activations import Activation

Tensor = torch.Tensor


class Softmax(nn._Frozen):
    dim: int
    activation: str | None

    def forward(self, x: Tensor) -> Tensor:
        return fused.Softmax(self.dim, Activation(self.activation))(x)


class Cat(nn._Frozen):
    dim: int

    def forward(self, tensors: Sequence[Tensor]) -> Tensor:
        return fused.Cat(self.dim)(tensors)


class TwoLinears(nn.FCFCAdd):
    def forward(self, x0: Tensor, x1: Tensor) -> Tensor:
        if x0.shape[:-1] == x1.shape[:-1]:
            return super().forward(x0, x1)
        total = functional.linear(x0, self.w0, self.b0) + functional.linear(x1, self.w1, self.b1)
        return Activation(self.activation).apply(total)


class Rewritten(nn._Frozen):
    """A module's graph, for calls like the one that was traced. The original serves other calls, and attributes."""

    graph_module: torch.fx.GraphModule
    original: Any
    arity: int

    def forward(self, *arguments: Any, **named: Any) -> Any:
        is_traced = not named and len(arguments) == self.arity and all(isinstance(x, Tensor) for x in arguments)
        return (self.graph_module if is_traced else self.original)(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        modules = vars(self).get("_modules", {})
        if name in modules or name.startswith("__") or "original" not in modules:
            return super().__getattr__(name)
        return getattr(modules["original"], name)


class RewrittenSequence(Rewritten):
    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[torch.nn.Module]:
        return iter(self.original)

    def __getitem__(self, index: int | slice) -> torch.nn.Module:
        return self.original[index]
