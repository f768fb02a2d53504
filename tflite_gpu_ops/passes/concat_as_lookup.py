"""Joins a concatenation with the functions of a byte around it, such as QUANTIZE before and a batch norm after."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..ir.byte_functions import ByteFunction, byte_function
from ..ir.epilogue import values_by_byte
from ..ir.graph import Graph, Node, Value
from ..ir.operations import Concat, ConcatSlice, Lookup
from .regions import Supports
from .rewriting import Evaluate, is_reshape
from .tables import is_byte

_LEAST_BYTES = 2**13  # a smaller concatenation may become part of a network's kernel
_WIDE_PART = 64  # channels; such parts fill their sectors, and their launches run beside other steps


def concats_as_lookups(graph: Graph, evaluate: Evaluate, supports: Supports) -> Graph:
    """One launch then writes whole rows, where each part had its own and wrote parts of sectors."""
    readers, nodes = graph.readers(), dict[Value, Node]()

    def before(x: Value) -> ByteFunction | None:
        """The function that makes a part, and nothing else."""
        function = _function_of(nodes[x]) if x in nodes and readers[x] == 1 else None
        return function if function and not function.total and function.source.run == x.shape[-1] else None

    def is_shared(x: Value) -> bool:
        """Such a part would have to be copied."""
        return x not in nodes or readers[x] > 1 or (is_reshape(nodes[x]) and is_shared(nodes[x].inputs[0]))

    def gathered(parts: Sequence[Value], y: Value) -> Node | None:
        inputs, sources, tables, operators = [], [], [], list[str]()
        for x in parts:
            function, channels = before(x), x.shape[-1]
            inputs.append(nodes[x].inputs[function.positions[0]] if function else x)
            sources.append(function.source if function else ConcatSlice(channels, channels, 0))
            tables.append(function.tables(evaluate) if function else _identity(x))
            operators += nodes[x].operators if function else ()
        node = Node(Lookup(tuple(sources), np.hstack(tables)), tuple(inputs), (y,), tuple(operators))
        return node if node.problem and supports(node.problem) else None

    def with_concat(node: Node) -> Node | None:
        """A function of the whole takes in all parts, so that their kernels write tensors of their own."""
        concats = [nodes[x] for x in node.inputs if x in nodes and readers[x] == 1 and _is_along_channels(nodes[x])]
        if not concats or not (function := _function_of(node)):
            return None
        x, *residual = (node.inputs[position] for position in function.positions)
        is_whole = function.source == ConcatSlice(x.shape[-1], x.shape[-1], 0)
        if not (is_whole and nodes.get(x) in concats and (first := gathered(nodes[x].inputs, node.output))):
            return None
        assert isinstance(first.operation, Lookup)
        tables = np.take_along_axis(function.tables(evaluate), first.operation.tables.view(np.uint8), 0)
        op = replace(first.operation, tables=tables, residual=function.total)
        return Node(op, (*first.inputs, *residual), node.outputs, first.operators + nodes[x].operators + node.operators)

    def with_runs(concat: Node) -> list[Node]:
        """Neighbouring narrow parts become one, unless their own kernels can write them in place."""
        y, inputs, made = concat.output, list[Value](), []
        for is_moved, group in itertools.groupby(concat.inputs, lambda x: is_shared(x) or before(x) is not None):
            parts = list(group)
            joined = Value((*y.shape[:-1], sum(x.shape[-1] for x in parts)), y.dtype)
            is_narrow = min(x.shape[-1] for x in parts) < _WIDE_PART
            if is_moved and is_narrow and parts[1:] and (node := gathered(parts, joined)):
                if len(parts) == len(concat.inputs):
                    return [replace(node, outputs=(y,), operators=node.operators + concat.operators)]
                made.append(node)
                parts = [joined]
            inputs += parts
        return [*made, replace(concat, inputs=tuple(inputs))]

    for node in graph.nodes:
        nodes |= dict.fromkeys(node.outputs, with_concat(node) or node)
    needed = replace(graph, nodes=tuple(dict.fromkeys(nodes.values()))).pruned().nodes
    steps = (each for node in needed for each in (with_runs(node) if _is_along_channels(node) else [node]))
    return replace(graph, nodes=tuple(steps)).pruned()


def _is_along_channels(node: Node) -> bool:
    op, y = node.operation, node.output
    is_concat = isinstance(op, Concat) and op.axis == len(y.shape) - 1 and is_byte(y) and y.operand.size >= _LEAST_BYTES
    return is_concat and all(x.constant is None and x.operand.size for x in node.inputs)


def _function_of(node: Node) -> ByteFunction | None:
    return byte_function(problem) if (problem := node.problem) else None


def _identity(x: Value) -> np.ndarray:
    return np.tile(values_by_byte(x.dtype).astype(x.dtype)[:, None], x.shape[-1])
