"""Traces a module with torch.fx, around the parts of which a graph would not be a true record."""

import copy
import dis
import inspect
import operator
import pickle
import random
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import fx

from .. import nn

_IN_PLACE = "iadd", "iand", "ifloordiv", "imod", "imul", "ior", "ipow", "isub", "itruediv", "ixor"
_TYPE_CHECKS = {"isinstance", "is_tensor", "type", "hasattr"}


class _Proxy(fx.Proxy):
    """fx's own records `a += b` as `a + b`, which other names for `a` would not see."""


def _recorded_in_place(name: str) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda a, b: a.tracer.create_proxy("call_function", getattr(operator, name), (a, b), {})


for _name in _IN_PLACE:
    setattr(_Proxy, f"__{_name}__", _recorded_in_place(_name))


class Tracer(fx.Tracer):
    """Stored graphs name this class."""

    proxy_buffer_attributes = True

    def __init__(self, opaque: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self.opaque, self.culprit = opaque or {}, ""

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if may_mutate(node) and node.args and getattr(node.args[0], "op", None) == "get_attr":
            raise fx.proxy.TraceError("it changes a tensor that outlives the call")
        return _Proxy(node, self)

    def is_leaf_module(self, module: torch.nn.Module, name: str) -> bool:
        return name in self.opaque or isinstance(module, nn._Frozen) or super().is_leaf_module(module, name)

    def call_module(self, module: torch.nn.Module, forward: Callable, args: tuple, kwargs: dict) -> Any:
        name = self.path_of_module(module)
        if self.is_leaf_module(module, name):
            return super().call_module(module, forward, args, kwargs)
        try:
            return _watched(module, lambda: super(Tracer, self).call_module(module, forward, args, kwargs))
        except Exception:
            self.culprit = self.culprit or name
            raise


def traced(module: torch.nn.Module) -> tuple[fx.GraphModule | None, dict[str, str]]:
    """Also gives the parts that stay calls, and why. The name "" is the module itself, which then has no graph."""
    opaque: dict[str, str] = {}
    while "" not in opaque:
        tracer = Tracer(opaque)
        try:
            _graph_module(_sharing_tensors(module), tracer)  # a failed trace may leave proxies in the module
        except Exception as error:  # whatever its code makes of a proxy
            opaque[tracer.culprit] = str(error).partition("\n")[0]
        else:
            return _graph_module(module, Tracer(opaque)), opaque
    return None, {"": opaque[""]}


def is_plain_call(module: torch.nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == len(_required(module)) == 1


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def checks_types(module: torch.nn.Module) -> bool:
    return any(_TYPE_CHECKS & {*code.co_names} for code in _own_code(module))


def may_mutate(node: fx.Node) -> bool:
    """For functions and methods."""
    name = str(getattr(node.target, "__name__", node.target))
    is_marked = name.strip("_") in (*_IN_PLACE, "setitem") or (name.endswith("_") and not name.startswith("_"))
    return node.op in ("call_function", "call_method") and bool(
        is_marked or node.kwargs.get("inplace") or "out" in node.kwargs
    )


def _graph_module(module: torch.nn.Module, tracer: Tracer) -> fx.GraphModule:
    if tracer.is_leaf_module(module, "") and is_plain_call(module):
        return fx.GraphModule(root := torch.nn.Sequential(module), tracer.trace(root))
    parameters, required = inspect.signature(module.forward).parameters, _required(module)
    optional = [x for x in parameters.values() if x.default is not x.empty]
    if tracer.is_leaf_module(module, "") or len(required) + len(optional) < len(parameters):
        raise fx.proxy.TraceError("its arguments are not plain tensors")
    tracer.create_args_for_root = lambda forward, *_: (  # type: ignore[method-assign]
        forward,
        [module, *(tracer.create_proxy("placeholder", name, (), {}) for name in required)],
    )
    return fx.GraphModule(module, _watched(module, lambda: tracer.trace(module)), type(module).__name__)


def _required(module: torch.nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [
        x.name for x in parameters if x.default is x.empty and x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
    ]


def _sharing_tensors(module: torch.nn.Module) -> torch.nn.Module:
    return copy.deepcopy(module, {id(x): x for x in (*module.parameters(), *module.buffers())})


def _watched(module: torch.nn.Module, trace: Callable[[], Any]) -> Any:
    """Refuses code that would take another path for a proxy, or that does something which no graph records."""
    codes, before = list(_own_code(module)), _surroundings(module)
    reasons = {
        "it has hooks": has_hooks(module),
        "it looks at types": checks_types(module),
        "it sets autocast": any("autocast" in code.co_names for code in codes),
        "it stores values": any(
            step.opname in ("STORE_ATTR", "STORE_GLOBAL") for code in codes for step in dis.get_instructions(code)
        ),
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        raise fx.proxy.TraceError(reason)
    result = trace()
    if _surroundings(module) != before:
        raise fx.proxy.TraceError("it stores values or draws random numbers")
    return result


def _surroundings(module: torch.nn.Module) -> tuple:
    sizes = {name: len(x) for name, x in vars(module).items() if isinstance(x, list | dict | set)}
    return sizes, random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()


def _own_code(module: torch.nn.Module) -> Iterator[types.CodeType]:
    """`forward`, and the methods and functions outside torch that it names."""
    pending, seen = [type(module).forward], set()
    while pending:
        function = inspect.unwrap(pending.pop())
        if function in seen or (function.__module__ or "").partition(".")[0] == "torch":
            continue
        seen.add(function)
        codes = [function.__code__]
        for code in codes:
            yield code
            codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
            named = (getattr(type(module), name, None) or function.__globals__.get(name) for name in code.co_names)
            pending += filter(inspect.isfunction, named)
