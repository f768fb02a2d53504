"""Rewrites that turn the copies around a matrix product into its strides."""

from dataclasses import replace

from ..ir.expr import Expr
from ..ir.graph import Node
from ..ir.indexing import (
    Shape,
    affine,
    axes_in,
    dense_axes,
    flat,
    index,
    indices,
    terms_of,
    unravelled,
    without_divisions,
)
from ..ir.operations import Copy, MatMul, Strided
from .rewriting import Rewriter

_ROW, _DEPTH, _COLUMN = 0, 1, 2  # the labels of a product's own axes. Those of its stack are negative.


def copies_into_matmul(r: Rewriter, node: Node) -> Node | None:
    for side in 0, 1:
        while isinstance(op := node.operation, MatMul) and (inner := r.source(node.inputs[side])):
            if not isinstance(copy := inner.operation, Copy):
                break
            places = _places(op)
            (places[side],) = unravelled([_source(copy)], (_axes(copy.shape), places[side]))
            if not (product := _with_places(op, places)):
                break
            inputs = (inner.inputs[0], node.inputs[1]) if side == 0 else (node.inputs[0], inner.inputs[0])
            node = replace(node, operation=product, inputs=inputs, operators=inner.operators + node.operators)
    return node


def matmul_into_copy(r: Rewriter, node: Node) -> Node | None:
    """The product writes its result where a permutation would move it."""
    if not isinstance(copy := node.operation, Copy) or not (inner := r.source(node.inputs[0])):
        return None
    order = dense_axes(_source(copy))
    if not isinstance(op := inner.operation, MatMul) or order is None or not r.is_only_reader(node):
        return None
    places = _places(op)
    (places[2],) = unravelled([flat(_axes(copy.shape))], (order, places[2]))
    product = _with_places(op, places) if inner.output.operand.size == node.output.operand.size else None
    operators = inner.operators + node.operators
    return replace(inner, operation=product, outputs=node.outputs, operators=operators) if product else None


def _axes(shape: Shape) -> list[Expr]:
    """A copy's, which must not be taken for the product's."""
    return [index((_COLUMN + 1 + axis,), size) for axis, size in enumerate(shape) if size > 1]


def _source(copy: Copy) -> Expr:
    strides = (stride for size, stride in zip(copy.shape, copy.strides, strict=True) if size > 1)
    return affine(zip(_axes(copy.shape), strides, strict=True), copy.offset)


def _matrix_axes(op: MatMul) -> list[tuple[Expr, Expr]]:
    row, depth, column = index((_ROW,), op.rows), index((_DEPTH,), op.depth), index((_COLUMN,), op.columns)
    return [(row, depth), (depth, column), (row, column)]


def _places(op: MatMul) -> list[Expr]:
    """In the left factor, the right one and the result."""
    layouts = zip((op.left, op.right, op.result), _matrix_axes(op), strict=True)
    return [affine(zip((*indices(op.stack), *axes), x.strides, strict=True), x.offset) for x, axes in layouts]


def _with_places(op: MatMul, places: list[Expr]) -> MatMul | None:
    """The stack may split into more axes. A matrix must stay contiguous along one of its own."""
    split = without_divisions(places)
    stack = [axis for axis in axes_in(split) if axis.value.label[0] < 0]
    layouts = []
    for place, own in zip(split, _matrix_axes(op), strict=True):
        strides, offset = terms_of(place)
        steps = tuple(strides.get(axis, 0) for axis in (*stack, *own))
        is_scattered = min(steps[-2:]) > 1
        if not strides.keys() <= {*stack, *own} or min(steps) < 0 or is_scattered:
            return None
        layouts.append(Strided(steps, offset))
    return replace(
        op, stack=tuple(axis.value.size for axis in stack), left=layouts[0], right=layouts[1], result=layouts[2]
    )
