"""The tracer that a stored graph names. torch.fx opens a graph by tracing its code again."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

_IN_PLACE = "iadd", "iand", "ifloordiv", "imod", "imul", "ior", "ipow", "isub", "itruediv", "ixor"


class _Proxy(fx.Proxy):
    """fx's own records `a += b` as `a + b`, which other names for `a` would not see."""


def _recorded_in_place(name: str) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda a, b: a.tracer.create_proxy("call_function", getattr(operator, name), (a, b), {})


for _name in _IN_PLACE:
    setattr(_Proxy, f"__{_name}__", _recorded_in_place(_name))


class Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)
