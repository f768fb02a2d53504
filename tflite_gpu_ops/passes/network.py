"""Joins small steps into one, which a back end may run as one kernel with its tensors on the chip."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..ir.graph import Graph, Node, Part, Value
from ..ir.operations import (
    Composite,
    Concat,
    Convolution,
    Fused,
    Library,
    Loop,
    Move,
    Network,
    RangedPair,
    Resize,
    View,
)
from .memory import plan_memory, plan_without_reuse

_LEAST_STEPS = 2
# A kernel's time to compile grows faster than its steps do, and runs compile side by side.
_MOST_STEPS, _MOST_IN_A_RUN, _MOST_RUNS = 96, 40, 32
_MOST_BYTES = 2**18  # that all steps of a whole graph write
_MOST_WEIGHT_BYTES = 2**21
_LIGHT_BYTES = 2**16  # that a step of a run reads and writes
_SPREAD_BYTES = 2**14  # up to here no space is reused, so steps wait only for what they read
_Plain = Fused | Library | Move | Concat | Resize | Loop

Accepts = Callable[[Node], bool]


def as_one_step(graph: Graph, without_composites: Callable[[], Graph], accepts: Accepts) -> Graph | None:
    """Only views of inputs stay outside. A composite step is a kernel's, so its parts are asked for."""
    steps = [node for node in graph.nodes if node.problem]
    if len(steps) > _MOST_STEPS or sum(y.operand.nbytes for node in steps for y in node.outputs) > _MOST_BYTES:
        return None
    if sum(map(_weight_bytes, steps)) > _MOST_WEIGHT_BYTES:
        return None
    if any(isinstance(node.operation, Composite) for node in steps):
        graph = without_composites()
    *views, run = _runs(graph, lambda node: True, len(graph.nodes))
    if _count(run) < _LEAST_STEPS:
        return None
    node = _network(run, set(graph.outputs), is_whole=True)
    return replace(graph, nodes=(*itertools.chain(*views), node)) if node.problem and accepts(node) else None


def with_runs_as_steps(graph: Graph, accepts: Accepts) -> Graph:
    readers, nodes, tried = graph.readers(), list[Node](), 0
    for run in _runs(graph, _is_light, _MOST_IN_A_RUN):
        if _count(run) > _LEAST_STEPS and tried < _MOST_RUNS:
            inner = Graph((), tuple(run), ()).readers()
            needed = {y for node in run for y in node.outputs if readers[y] > inner[y]}
            tried += 1
            if (node := _network(run, needed, is_whole=False)).problem and accepts(node):
                nodes.append(node)
                continue
        nodes += run
    return graph if len(nodes) == len(graph.nodes) else replace(graph, nodes=tuple(nodes))


def _runs(graph: Graph, takes: Callable[[Node], bool], most: int) -> Iterator[list[Node]]:
    """In an order in which they can run. A node that no run takes comes alone: before a run that it does not need."""
    run, made, count = list[Node](), set[Value](), 0
    for node in graph.nodes:
        is_view = isinstance(node.operation, View)
        joins = made.issuperset(node.inputs) if is_view else takes(node)
        if (count == most and not is_view) if joins else not made.isdisjoint(node.inputs):
            yield run
            run, made, count = [], set(), 0
        if joins:
            run.append(node)
            made.update(node.outputs)
            count += not is_view
        else:
            yield [node]
    yield run


def _count(run: Sequence[Node]) -> int:
    return sum(node.problem is not None for node in run)


def _is_light(node: Node) -> bool:
    op, values = node.operation, (*node.inputs, *node.outputs)
    # A layer reads its weights for each tile of rows, and a region often gathers a few of its own.
    reads = max(op.window.places // 16, 1) if isinstance(op, Convolution) else 1 / 8 if isinstance(op, Fused) else 1
    size = sum(x.operand.nbytes for x in values if x.constant is None) + reads * _weight_bytes(node)
    return isinstance(op, _Plain) and size <= _LIGHT_BYTES and all(x.dtype != "float16" for x in values)


def _weight_bytes(node: Node) -> int:
    op = node.operation
    steps = filter(None, (op.product, op.layer) if isinstance(op, RangedPair) else [node.problem])
    own = sum(
        x.operation.stored.size * x.inputs[0].dtype.itemsize for x in steps if isinstance(x.operation, Convolution)
    )
    return own + sum(x.constant.nbytes for x in node.inputs if x.constant is not None)


def _network(run: Sequence[Node], needed: set[Value], is_whole: bool) -> Node:
    """A part of a concatenation that ends after the run is a value of its own there, and is copied into its slot."""
    made, steps, parts = {y for node in run for y in node.outputs}, [], dict[Value, Part]()
    for node in run:
        outer = {y: part for y, part in node.parts.items() if part.whole not in made}
        if isinstance(node.operation, View) and node.inputs[0] in parts:
            outer = {node.output: parts[node.inputs[0]]}
        parts |= outer
        steps.append(replace(node, parts={y: part for y, part in node.parts.items() if y not in outer}))
    inputs = tuple(dict.fromkeys(x for node in run for x in node.inputs if x.constant is None and x not in made))
    outputs = tuple(y for node in run for y in node.outputs if y in needed)
    body = Graph(inputs, tuple(steps), outputs)
    memory = plan_without_reuse(body)
    memory = memory if memory.size <= _SPREAD_BYTES else plan_memory(body)
    operators = tuple(name for node in run for name in node.operators)
    op = Network(body, memory.offsets, memory.size, is_whole)
    return Node(op, inputs, outputs, operators, {y: parts[y] for y in outputs if y in parts})
