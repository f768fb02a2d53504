"""Calls of a torch.fx graph as Python's syntax trees."""

import ast
import functools
import inspect
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.nn import functional

_SYMBOLS: dict[Any, Any] = {
    operator.add: ast.Add,
    operator.sub: ast.Sub,
    operator.mul: ast.Mult,
    operator.truediv: ast.Div,
    operator.floordiv: ast.FloorDiv,
    operator.mod: ast.Mod,
    operator.pow: ast.Pow,
    operator.matmul: ast.MatMult,
    **dict.fromkeys((operator.and_, torch.bitwise_and), ast.BitAnd),
    **dict.fromkeys((operator.or_, torch.bitwise_or), ast.BitOr),
    **dict.fromkeys((operator.xor, torch.bitwise_xor), ast.BitXor),
}
_COMPARISONS: dict[Any, Any] = {
    operator.lt: ast.Lt,
    operator.le: ast.LtE,
    operator.gt: ast.Gt,
    operator.ge: ast.GtE,
    operator.eq: ast.Eq,
    operator.ne: ast.NotEq,
}
_CASTS = {torch.float32: "float", torch.float64: "double", torch.int32: "int", torch.int64: "long", torch.bool: "bool"}
# torch's functions hand their default arguments on to torch.fx, and these show in no signature.
_DEFAULTS = {"ceil_mode": False, "dilation": 1, "padding": 0, "return_indices": False, "value": 0}
_TAKE_AN_AXIS = torch.cat, torch.softmax, torch.log_softmax, "amax", "amin", "argmax", "argmin", "mean", "sum"
_PAIRS = "stride", "padding", "scale_factor"


def tree_of(node: fx.Node, trees: Mapping[fx.Node, ast.expr]) -> ast.expr:
    """`trees` has those of its operands."""
    target, arguments, named = node.target, list(node.args), _stated(node)
    if node.op == "get_attr":
        return ast.Name(f"self.{target}")
    if target in _TAKE_AN_AXIS and len(arguments) == 2:
        named = {"dim": arguments.pop(), **named}
    if target in (functional.max_pool2d, functional.avg_pool2d):
        arguments[1:] = map(single, arguments[1:])
    if target == "to" and arguments[-1] in _CASTS:
        target = _CASTS[arguments.pop()]  # type: ignore[index]
    operands = [operand_tree(x, trees) for x in arguments]
    keywords = {key: operand_tree(x, trees) for key, x in named.items()}
    if target == "size":
        return ast.Subscript(ast.Attribute(operands[0], "shape"), operands[1])
    if node.op == "call_module":
        return call(f"self.{target}", operands, keywords)
    if node.op == "call_method":
        return call(ast.Attribute(operands[0], str(target)), operands[1:], keywords)
    if target in _SYMBOLS:
        return ast.BinOp(operands[0], _SYMBOLS[target](), operands[1])
    if target in _COMPARISONS:
        return ast.Compare(operands[0], [_COMPARISONS[target]()], operands[1:])
    if target is operator.getitem:
        return ast.Subscript(operands[0], operands[1])
    if target is getattr:
        return ast.Attribute(operands[0], str(arguments[1]))
    return call(_name_of(target), operands, keywords)


def operand_tree(value: Any, trees: Mapping[fx.Node, Any]) -> ast.expr:
    return _literal(fx.map_arg(value, trees.__getitem__))


def call(function: str | ast.expr, arguments: Sequence[Any], named: Mapping[str, Any]) -> ast.expr:
    callee = ast.Name(function) if isinstance(function, str) else function
    return ast.Call(callee, list(map(_literal, arguments)), [ast.keyword(key, _literal(x)) for key, x in named.items()])


def _literal(value: Any) -> ast.expr:
    match value:
        case ast.expr():
            return value
        case tuple():
            return ast.Tuple(list(map(_literal, value)))
        case list():
            return ast.List(list(map(_literal, value)))
        case slice():
            return ast.Slice(*(None if x is None else _literal(x) for x in (value.start, value.stop, value.step)))
        case torch.dtype() | torch.layout() | torch.memory_format():
            return ast.Name(str(value))
        case int() | float() if math.copysign(1, value) < 0:
            return ast.UnaryOp(ast.USub(), _literal(-value))
        case float():
            return ast.Constant(_shortest(value)) if math.isfinite(value) else ast.Name(f"torch.{value}")
    return ast.Constant(value)


def text_of(tree: ast.expr) -> str:
    """Its only strings are the options of torch's functions, which have no quotes in them."""
    return ast.unparse(tree).replace("'", '"')


def single(value: Any) -> Any:
    """torch takes one number for sizes that are all the same."""
    return value[0] if isinstance(value, tuple | list) and len(set(value)) == 1 else value


def _shortest(number: float) -> float:
    """The fewest digits that give the same float32. Those of the largest are a number that torch finds too large."""
    if number >= float(np.finfo(np.float32).max) or float(np.float32(number)) != number:
        return number
    return float(str(np.float32(number)))


def _stated(node: fx.Node) -> dict[str, Any]:
    """The named arguments that are not the default."""
    parameters = inspect.signature(node.target).parameters if inspect.isfunction(node.target) else {}
    defaults = {"copy": False, "layout": torch.strided, "pin_memory": False}
    defaults |= {name: x.default for name, x in parameters.items()}
    defaults |= _DEFAULTS if node.target in (functional.max_pool2d, functional.pad) else {}
    stated = {key: x for key, x in node.kwargs.items() if x is not None and x != defaults.get(key)}
    return {key: single(x) if key in _PAIRS else x for key, x in stated.items()}


@functools.cache
def _name_of(function: Any) -> str:
    name = function.__name__.partition(".")[0]
    if isinstance(function, torch._ops.OpOverload):  # torch's built-in functions are made from these same schemas
        is_public = inspect.isbuiltin(getattr(torch, name, None)) and not name.startswith("_")
        return f"torch.{name}" if is_public else f"torch.ops.{function.overloadpacket}"
    if getattr(torch, name, None) is function:
        return f"torch.{name}"
    if getattr(torch.fft, name.removeprefix("fft_"), None) is function:
        return f"torch.fft.{name.removeprefix('fft_')}"
    return next(f"F.{name}" for name, x in vars(functional).items() if x is function)
