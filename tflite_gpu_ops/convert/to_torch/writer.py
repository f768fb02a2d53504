"""Writes a torch.fx graph, and knows where in it each value is."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import fx

from ...ir.graph import Value
from ...ir.indexing import Shape
from ...tensors import torch_dtype

Proxy = Any  # torch's functions take fx.Proxy, though their annotations do not


class Writer:
    """Images are also kept in NCHW, so that a chain of convolutions has no permutations once dead code is dropped."""

    samples: Proxy
    device: Proxy

    def __init__(self) -> None:
        self.root, self.graph = torch.nn.Module(), fx.Graph()
        self.images: dict[Value, Proxy] = {}  # [samples * images, channels, height, width]
        self.tracer, self._numbers = fx.proxy.GraphAppendingTracer(self.graph), itertools.count()
        self._rows: dict[Value, Proxy] = {}
        self._constants: dict[int, Proxy] = {}

    def proxy(self, node: fx.Node) -> Proxy:
        return fx.Proxy(node, self.tracer)

    def define(self, value: Value, x: Proxy, is_shaped: bool = False) -> None:
        self._rows[value] = x if is_shaped else x.reshape(-1, *value.shape)

    def define_images(self, value: Value, x: Proxy, shape: Shape) -> None:
        self.define(value, x.permute(0, 2, 3, 1))
        if shape == value.shape:
            self.images[value] = x

    def rows(self, value: Value) -> Proxy:
        """[samples, *shape]."""
        if value.constant is None:
            return self._rows[value]
        return torch.ops.aten.expand.default(self.constant(value.constant), [self.samples, *value.shape])

    def as_images(self, value: Value, shape: Shape) -> Proxy:
        if shape == value.shape and value in self.images:
            return self.images[value]
        return self.rows(value).reshape(-1, *shape[1:]).permute(0, 3, 1, 2)

    def constant(self, array: np.ndarray, is_learned: bool = True) -> Proxy:
        """A lone number is more often an epsilon or a factor of the design than a weight."""
        if id(array) not in self._constants:
            name, x = f"constant{next(self._numbers)}", torch.from_numpy(np.array(array, order="C"))
            if is_learned and x.is_floating_point() and x.numel() > 1:
                self.root.register_parameter(name, torch.nn.Parameter(x))
            else:
                self.root.register_buffer(name, x)
            self._constants[id(array)] = self.tracer.create_proxy("get_attr", name, (), {})
            self._constants[id(array)].node.meta["array"] = array  # so that no other takes its identity
        return self._constants[id(array)]

    def layer(self, module: torch.nn.Module, x: Proxy) -> Proxy:
        name = f"{type(module).__name__.lower()}_{next(self._numbers)}"
        self.root.add_module(name, module)
        return self.tracer.create_proxy("call_module", name, (x,), {})

    def cast(self, x: Proxy, value: Value) -> Proxy:
        return x.to(torch_dtype(value.dtype))
