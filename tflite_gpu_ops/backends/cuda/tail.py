"""Prints a float layer's tail as the body of a CUDA function of `accumulator`."""

from collections.abc import Callable, Mapping

import numpy as np

from ...ir.epilogue import ACCUMULATOR
from ...ir.expr import Expr, walk
from ...ir.indexing import INDEX_OPS
from ..primitives import primitive_of


def tail_body(root: Expr, leaf: Callable[[Expr], str], spelled: Mapping[str, str]) -> str:
    """`leaf` gives the text of a param or another load. `spelled` replaces the C text of some primitives."""
    names: dict[Expr, str] = {}
    statements = []
    for node in walk([root]):
        if node.op == "load" and node.value[0] is ACCUMULATOR:
            text = "accumulator"
        elif node.op in ("load", "param"):
            text = leaf(node)
        elif node.op in INDEX_OPS or node.dtype.kind == "i":
            continue
        elif node.op == "constant":
            text = f"__int_as_float({float_bits(node.number.item())})"
        else:
            text = (spelled.get(node.op) or primitive_of(node).c).format(*(names[x] for x in node.args), T="float")
        names[node] = f"v{len(names)}"
        statements.append(f"const auto {names[node]} = {text};")
    return f"{{ {' '.join(statements)} return {names[root]}; }}"


def float_bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))
