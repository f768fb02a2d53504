"""The values that only a call will know, and the graph that records what is done with them."""

import dis
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import fx

from .guards import is_constant

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift"
_IN_PLACE = tuple(f"i{name}" for name in _ARITHMETIC)
_OTHER_OPERATORS = "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "getitem", "setitem"
_MAY_BE_NONE = "grad", "grad_fn", "index"  # no object can answer `is None` for another
_UNKNOWN_TEXT = "<a value of this call>"
_MAKES_TEXT = "it turns a tensor's properties into text"


class Untraceable(Exception):
    """Its message completes "left alone, as"."""


def refuse(reason: str) -> Callable[..., NoReturn]:
    def refusing(*_: Any) -> NoReturn:
        raise Untraceable(reason)

    return refusing


class Recording:
    """A graph, and the modules and tensors that it names."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.objects = types.SimpleNamespace()
        self.loose_texts = 0  # formatted symbols that have not ended in an assertion's message, where they do no harm

    def name_of(self, value: Any) -> str:
        name = f"object{len(vars(self.objects))}"
        setattr(self.objects, name, value)
        return name

    def record(self, kind: str, target: Any, /, *arguments: Any, **named: Any) -> "Symbol":
        if target is torch._assert:
            self.loose_texts -= sum(x.count(_UNKNOWN_TEXT) for x in (*arguments, *named.values()) if type(x) is str)
        node = self.graph.create_node(kind, target, self._argument(arguments), self._argument(named))
        return Symbol(self, node)

    def finish(self, result: Any) -> None:
        if self.loose_texts:
            raise Untraceable(_MAKES_TEXT)
        self.graph.output(self._argument(result, is_result=True))
        self.drop_unused_reads()

    def drop_unused_reads(self) -> None:
        for node in list(reversed(self.graph.nodes)):
            if not node.users and (node.target is getattr or node.op == "get_attr"):
                self.graph.erase_node(node)

    def function(self) -> Callable[..., Any]:
        code = self.graph.python_code("self")
        namespace: dict[str, Any] = dict(code.globals)
        exec(compile(code.src, "<optimized forward>", "exec"), namespace)
        return types.MethodType(namespace["forward"], self.objects)

    def _argument(self, value: Any, is_result: bool = False) -> Any:
        kind = type(value)
        if kind is Symbol:
            return value._node
        if kind is slice:
            return slice(*self._argument((value.start, value.stop, value.step)))
        if kind in (tuple, list) or (kind is fx.immutable_collections.immutable_list and not is_result):
            return (tuple if kind is tuple else list)(self._argument(item, is_result) for item in value)
        if kind is dict and all(type(key) in (str, int) for key in value):
            return {key: self._argument(item, is_result) for key, item in value.items()}
        if kind in (types.NoneType, bool, int, float, str, torch.dtype):
            return value
        if is_constant(value):
            return self.graph.create_node("get_attr", self.name_of(value))
        raise Untraceable(f"it passes on a {kind.__name__}")


class Symbol:
    """Unlike `fx.Proxy`, it records `+=` as a change in place, and refuses to be hashed or printed."""

    __slots__ = "_node", "_recording"

    def __init__(self, recording: Recording, node: fx.Node) -> None:
        self._recording = recording
        self._node = node

    def __getattr__(self, name: str) -> "Symbol":
        if name.startswith("_") or name in _MAY_BE_NONE:
            raise Untraceable(f"it reads a tensor's {name}")
        return self._recording.record("call_function", getattr, self, name)

    def __call__(self, /, *arguments: Any, **named: Any) -> "Symbol":
        if self._node.target is not getattr:
            raise Untraceable("it calls a result")
        owner: Any = self._node.args[0]
        return self._recording.record(
            "call_method", self._node.args[1], Symbol(self._recording, owner), *arguments, **named
        )

    def __iter__(self) -> Iterator["Symbol"]:
        """Only an assignment to several names tells how many items there are."""
        caller = sys._getframe(1)
        operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[operation] != "UNPACK_SEQUENCE":
            raise Untraceable("it loops over a tensor")
        items = self._recording.record("call_function", unpacked, self, count)
        return (self._recording.record("call_function", operator.getitem, items, index) for index in range(count))

    def __format__(self, _: str) -> str:
        self._recording.loose_texts += 1
        return _UNKNOWN_TEXT

    def __hash__(self) -> int:
        """A known tensor has just one symbol, so that is as good a key."""
        if self._node.op != "get_attr":
            raise Untraceable("it uses a tensor's properties as keys")
        return id(self)

    __bool__ = __len__ = __index__ = __float__ = __contains__ = refuse("it branches on values or sizes")
    __repr__ = refuse(_MAKES_TEXT)


def is_size(symbol: Symbol) -> bool:
    """Whether it is sure to be a tensor's shape, a part of that, or a number made of sizes."""
    return _is_size(symbol._node)


def _is_size(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return type(value) in (int, float)
    if value.target is getattr:
        return value.args[1] in ("shape", "ndim")
    if value.op == "call_method":
        return value.target in ("size", "dim", "numel")
    if value.target in (operator.getitem, unpacked):
        return _is_size(value.args[0])
    return value.meta.get("is_size", False)


def unpacked(items: Any, count: int) -> tuple:
    items = tuple(items)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


def operate(name: str, left: Any, right: Any) -> Any:
    """fx writes `a += b` so that a number's other names change too, and `(-2) ** b` without its brackets."""
    return getattr(operator, name)(left, right)


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Symbol]:
    def recorded(symbol: Symbol, *others: Any) -> Symbol:
        operands = (*others, symbol) if is_reflected else (symbol, *others)
        if name == "pow" or name in _IN_PLACE:
            return symbol._recording.record("call_function", operate, name, *operands)
        result = symbol._recording.record("call_function", getattr(operator, f"__{name}__"), *operands)
        result._node.meta["is_size"] = all(map(_is_size, result._node.args))
        return result

    return recorded


for _name in _ARITHMETIC:
    setattr(Symbol, f"__r{_name}__", _operator(_name, is_reflected=True))
for _name in *_ARITHMETIC, *_OTHER_OPERATORS, *_IN_PLACE:
    setattr(Symbol, f"__{_name}__", _operator(_name))
