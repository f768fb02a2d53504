"""Quantized functions as tables."""

from collections.abc import Callable

import numpy as np

from ...ir.epilogue import Epilogue, values_by_byte
from ...ir.graph import Value
from ...ir.meanings import Lookup
from ...ir.operations import Elementwise
from ..builder import Builder, literal
from ..checks import broadcast_shape


def looked_up(b: Builder, x: Value, table: np.ndarray) -> Value:
    if x.dtype.itemsize == table.itemsize == 1:
        return b.add(Elementwise(Epilogue(x.dtype, table=table)), [x], x.shape, table.dtype)
    return b.formula(lambda x, table: table[x.int()], [x, literal(table)], x.shape, table.dtype, Lookup())


def looked_up_pairs(b: Builder, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Value:
    """`function` gets all pairs of stored bytes. A constant scalar leaves a table of one operand, which can fuse."""
    first, second = b.input(0), b.input(1)
    shape, values = broadcast_shape(first.shape, second.shape), values_by_byte(first.dtype)
    for x, other in (first, second), (second, first):
        if other.constant is not None and other.operand.size == 1 and x.shape == shape:
            fixed = np.full(256, other.constant.item())
            return looked_up(b, x, function(values, fixed) if x is first else function(fixed, values))
    table = literal(function(*np.meshgrid(values, values, indexing="ij")))
    return b.formula(lambda x, y, table: table[x.int(), y.int()], [first, second, table], shape, meaning=Lookup())
