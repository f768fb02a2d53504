"""Makes a product of 16-bit integers from 8-bit ones, for which the back ends have kernels.

A value is 256 times its high byte plus its low one. Each pair of bytes gives exact 32-bit sums, and an expression
joins those and applies the epilogue.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..ir.epilogue import Epilogue
from ..ir.expr import INT32, Expr
from ..ir.graph import Graph, Node, Value
from ..ir.indexing import indices, load_all, offset_in, store
from ..ir.operations import Convolution, DynamicConvolution, Fused, MatMul, Problem, accumulator_dtype
from ..ir.stages import apply_epilogue

_INT8 = np.dtype(np.int8)
_MOST_DEPTH = 2**31 // (255 * 255)  # so that no sum of products of bytes leaves 32 bits

Product = Convolution | DynamicConvolution | MatMul


class _Plane(NamedTuple):
    """It adds (value - zero_point) << shift to a factor."""

    value: Value
    zero_point: int
    shift: int


def in_byte_planes(graph: Graph, supports: Callable[[Problem], object]) -> Graph:
    """Only products that have no kernel change, and only if all their parts have one."""
    split = functools.cache(_split)  # the readers of a tensor share its planes
    nodes: list[Node] = []
    for node in graph.nodes:
        op, problem, parts = node.operation, node.problem, []
        if isinstance(op, Product) and problem and _is_splittable(op, problem) and not supports(problem):
            parts = _parts(node, op, problem, split)
        nodes += parts if parts and all(part.problem and supports(part.problem) for part in parts) else [node]
    return replace(graph, nodes=tuple(dict.fromkeys(nodes)))


def _is_splittable(op: Product, problem: Problem) -> bool:
    """A Convolution has int16 weights where the file has bytes."""
    if problem.inputs[0].dtype != np.int16:
        return False
    if isinstance(op, Convolution):
        return op.stored.dtype == np.int16 and math.prod(op.stored.shape[1:]) <= _MOST_DEPTH
    return (op.depth if isinstance(op, MatMul) else math.prod(op.weight_shape[1:])) <= _MOST_DEPTH


def _split(x: Value) -> Node:
    """The low byte has 128 taken off, to be signed too."""
    size = x.operand.size
    (place,), value = indices([size]), load_all(0, x.dtype, [size])
    stores = store(0, place, (value >> 8).cast(_INT8)), store(1, place, ((value & 255) - 128).cast(_INT8))
    return Node(Fused("byte_planes", stores), (x,), (Value(x.shape, _INT8), Value(x.shape, _INT8)), ())


def _planes(x: Value, zero_point: int, split: Callable[[Value], Node]) -> list[_Plane]:
    if x.dtype != np.int16:
        return [_Plane(x, zero_point, 0)]
    high, low = split(x).outputs
    return [_Plane(high, zero_point >> 8, 8), _Plane(low, (zero_point & 255) - 128, 0)]


def _parts(node: Node, op: Product, problem: Problem, split: Callable[[Value], Node]) -> list[Node]:
    factors = node.inputs[: 1 if isinstance(op, Convolution) else 2]
    planes = [_planes(x, zero_point, split) for x, zero_point in zip(factors, _zero_points(op), strict=True)]
    products, shifts = [], []
    for pair in itertools.product(*planes):
        part = _with_zero_points(replace(op, epilogue=Epilogue(INT32)), [plane.zero_point for plane in pair])
        products.append(
            Node(part, tuple(plane.value for plane in pair), (Value(node.output.shape, INT32),), node.operators)
        )
        shifts.append(sum(plane.shift for plane in pair))
    splits = [split(x) for x in factors if x.dtype == np.int16]
    return [*splits, *products, _joined(node, op, problem, [product.output for product in products], shifts)]


def _zero_points(op: Product) -> tuple[int, ...]:
    if isinstance(op, MatMul):
        return op.zero_points
    return (op.zero_point,) if isinstance(op, Convolution) else (op.zero_point, op.weight_zero_point)


def _with_zero_points(op: Product, zero_points: list[int]) -> Product:
    if isinstance(op, MatMul):
        return replace(op, zero_points=(zero_points[0], zero_points[1]))
    if isinstance(op, Convolution):
        return replace(op, zero_point=zero_points[0])
    return replace(op, zero_point=zero_points[0], weight_zero_point=zero_points[1], has_bias=False)


def _joined(node: Node, op: Product, problem: Problem, sums: list[Value], shifts: list[int]) -> Node:
    """An accumulator of 32 bits wraps here as it does in the whole product."""
    channels = 1 if isinstance(op, MatMul) else op.window.out_channels
    shape, dtype = (node.output.operand.size // channels, channels), accumulator_dtype(problem)
    terms: list[Expr] = [load_all(at, INT32, shape).cast(dtype) << shift for at, shift in enumerate(shifts)]
    bias = node.inputs[2:3] if isinstance(op, DynamicConvolution) and op.has_bias else ()
    terms += [load_all(len(sums), x.dtype, [channels]) for x in bias]
    value = apply_epilogue(functools.reduce(operator.add, terms), op.epilogue, indices(shape)[1])
    stores = (store(0, offset_in(shape, indices(shape)), value.cast(node.output.dtype)),)
    return Node(Fused("joined_planes", stores), (*sums, *bias), node.outputs, node.operators)
