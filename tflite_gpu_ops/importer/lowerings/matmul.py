"""BATCH_MATMUL: a product of two stacks of matrices, or a 1x1 convolution if the right ones are weights."""

import math

from ...ir.graph import Value
from ...ir.indexing import Shape, strides_of
from ...ir.operations import MatMul, Strided, Window
from ..builder import Builder
from ..checks import broadcast_shape, require
from ..table import lowers, same
from .products import Filters, arithmetic_of, convolved

_TYPES = [*same(("float32", "int8", "int16"), 2), ("float32", "int8", "float32"), ("int16", "int8", "int16")]


@lowers("BATCH_MATMUL", "BatchMatMulOptions", [*_TYPES, ("int8", "int8", "int32")])
def batch_matmul(b: Builder) -> None:
    left, right = _transposed(b, b.input(0), b.options["AdjX"]), _transposed(b, b.input(1), not b.options["AdjY"])
    (*_, rows, depth), (*_, columns, right_depth) = left.shape, right.shape
    require(depth == right_depth, f"the shapes {list(b.input(0).shape)} and {list(b.input(1).shape)} do not multiply")
    stack = broadcast_shape(left.shape[:-2], right.shape[:-2])
    # Each matrix on the right is a group of the convolution. A lone one serves all rows.
    groups = math.prod(stack) if math.prod(right.shape[:-2]) > 1 else 1
    places = math.prod(stack) * rows // groups
    if groups > 1:
        left = b.permuted(b.broadcast(left, (*stack, rows, depth)), (1, 0, 2), (groups, rows, depth))
        right = b.broadcast(right, (*stack, columns, depth))
    scale_axis = len(b.input(1).shape) - 1 - b.options["AdjY"]
    filters = Filters(b.reshaped(right, (groups * columns, 1, 1, depth)), b.tensor(1), scale_axis)
    shape = places, groups, columns
    if _takes_weights(b) or 0 in (*shape, depth):
        window = Window(places, 1, 1, groups * depth, 1, 1, groups * columns)
        y = convolved(b, left, b.tensor(0), filters, window, shape, places * groups)
        return b.define(b.reshaped(b.permuted(y, (1, 0, 2)), (*stack, rows, columns)))
    # The copies above are strides, which a pass takes into the product.
    _, zero_points, epilogue = arithmetic_of(b, left, b.tensor(0), filters, groups * columns)
    sizes: Shape = groups, places, columns
    layouts = Strided((depth, groups * depth, 1)), Strided((columns * depth, 1, depth)), Strided(strides_of(sizes))
    product = MatMul((groups,), places, depth, columns, *layouts, epilogue, zero_points)
    b.emit(product, [left, right], (*stack, rows, columns))


def _takes_weights(b: Builder) -> bool:
    """Only a convolution packs constants, has a scale for each column, or quantizes its input."""
    left, right, parameters = b.input(0), b.input(1), b.tensor(1).quantization
    is_by_column = right.dtype.kind != "f" and parameters is not None and parameters.scales.size > 1
    return right.constant is not None or is_by_column or (left.dtype.kind == "f") != (right.dtype.kind == "f")


def _transposed(b: Builder, x: Value, swaps: bool) -> Value:
    rank = len(x.shape)
    require(rank >= 2, f"{list(x.shape)} is no matrix")
    return b.permuted(x, [*range(rank - 2), rank - 1, rank - 2]) if swaps else x
