"""What traced code may use. Anything that is not listed here may have state, so it ends the trace."""

import dis
import functools
import inspect
import itertools
import math
import types
from typing import Any

import torch

from ... import ops

BUILTINS = {
    *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "filter", "float", "int", "iter", "len", "list"),
    *("map", "next", "pow", "range", "reversed", "round", "set", "slice", "sorted", "str", "sum"),
    *("tuple", "zip"),
}
TYPE_CHECKS = {"issubclass", "type", "callable"}

_OPERATOR_MODULES = "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._C._linalg", "torch._C._fft"
_OWN_OPERATORS = ops.bmm, ops.cat, ops.conv2d, ops.fc_fc_add, ops.fc_fc_add_int8, ops.quantized_gemm, ops.softmax
# No object sees these instructions at work, so the code is searched for them.
_INSTRUCTIONS = {
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"), "it stores values"),
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "it looks at types"),
    "IMPORT_NAME": "it imports a module",
    "PUSH_EXC_INFO": "it has a `with` or `try` block",
}


def is_operator(value: Any) -> bool:
    """Whether it is a function on tensors, whose calls a graph repeats with all of their effects."""
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(value).startswith(("aten.", "tflite_gpu."))
    if not isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return False
    is_private = isinstance(value, types.FunctionType) and value.__name__.startswith("_") and value is not torch._assert
    if is_private or value is torch.nn.functional.multi_head_attention_forward:  # they may give None
        return False
    is_native = getattr(torch._C._VariableFunctions, value.__name__, None) is value
    return is_native or value.__module__ in _OPERATOR_MODULES or value in (*_OWN_OPERATORS, torch._assert)


def is_math(value: Any) -> bool:
    return isinstance(value, types.BuiltinFunctionType) and value.__self__ is math


def is_pure_builtin(value: Any) -> bool:
    return any(value is each for each in (itertools.chain, itertools.islice, functools.reduce))


def is_inert(function: types.FunctionType) -> bool:
    """Whether `False` can stand for a call: torchvision's usage log, and a question that eager calls answer so."""
    is_usage_log = (function.__module__, function.__name__) == ("torchvision.utils", "_log_api_usage_once")
    return is_usage_log or function is torch.jit.is_tracing


@functools.lru_cache(1024)
def objection_to(code: types.CodeType) -> str | None:
    steps = list(dis.get_instructions(code))
    for before, step in itertools.pairwise(steps):
        if step.opname in _INSTRUCTIONS:
            return _INSTRUCTIONS[step.opname]
        if step.opname == "IS_OP" and (before.opname, before.argval) != ("LOAD_CONST", None):
            return "it compares identities"
    if {"__class__", "__dict__"} & {*code.co_names}:
        return "it looks at types"
    outer = {*code.co_freevars}
    for inner in _with_nested(code):
        writes = (step for step in dis.get_instructions(inner) if step.opname in ("STORE_DEREF", "DELETE_DEREF"))
        if any(step.argval in outer for step in writes):
            return "it stores values"
    return next(filter(None, map(objection_to, filter(inspect.iscode, code.co_consts))), None)


def _with_nested(code: types.CodeType) -> list[types.CodeType]:
    return [code, *(each for inner in filter(inspect.iscode, code.co_consts) for each in _with_nested(inner))]
