"""A graph while its regions are merged: steps that know their readers, and see through reshapes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from ..ir.expansion import expanded
from ..ir.expr import Expr, param
from ..ir.graph import Graph, Node, Part, Value
from ..ir.indexing import substituted
from ..ir.operations import Fused, Move, Resize
from ..ir.regions import Stores, loads_in, reduced_axes, renamed, sources_of
from .rewriting import is_reshape

_MOST_HOISTED = 64  # steps that move up to make room for a merged one


@dataclass(eq=False)
class Step:
    """Its inputs are the values whose bytes it reads. A region's loads and stores name values."""

    members: list[Node]  # the nodes that it stands for
    inputs: list[Value]
    outputs: list[Value]
    rank: tuple[int, ...]  # steps can run in the order of their ranks
    stores: Stores = ()
    node: Node | None = None  # until it is merged
    parts: Mapping[Value, Part] = field(default_factory=dict)


class StepGraph:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._positions = graph, {node: position for position, node in enumerate(graph.nodes)}
        self._reshapes = {node.output: node for node in graph.nodes if is_reshape(node)}
        self._results = set(map(self._root, graph.outputs))
        self._steps: dict[Step, None] = {}
        self.producers: dict[Value, Step] = {}
        self.readers: dict[Value, dict[Step, None]] = defaultdict(dict)
        for node in graph.nodes:
            if node.output not in self._reshapes:
                self._add(self._opened(node))

    def __iter__(self) -> Iterator[Step]:
        """In order, and without those that are merged away meanwhile."""
        return (step for step in sorted(self._steps, key=lambda step: step.rank) if step in self._steps)

    def producers_of(self, step: Step) -> list[Step]:
        return list(dict.fromkeys(self.producers[x] for x in step.inputs if x in self.producers))

    def other_readers(self, producer: Step, consumer: Step) -> list[Step]:
        return [step for y in producer.outputs for step in self.readers[y] if step is not consumer]

    def is_needed(self, value: Value, but_for: Step) -> bool:
        return value in self._results or any(step is not but_for for step in self.readers[value])

    def is_private(self, producer: Step, consumer: Step) -> bool:
        return not any(self.is_needed(y, consumer) for y in producer.outputs)

    def rewrite(self, consumer: Step, producer: Step, stores: Stores) -> Step:
        """The consumer now does without the producer, which stays if others need it."""
        gone = [producer] if self.is_private(producer, consumer) else []
        return self._replace([*gone, consumer], stores, consumer.rank)

    def merge(self, producer: Step, consumer: Step, stores: Stores) -> Step | None:
        """One step does the work of both, unless some other lies between them."""
        rank = consumer.rank
        if any(step.rank < rank for step in self.other_readers(producer, consumer)):
            if (between := self._between(producer, consumer)) is None:
                return None
            for number, step in enumerate(between):
                step.rank = *producer.rank, number
            rank = *producer.rank, len(between)
        live = (x for x in stores if x.value in consumer.outputs or self.is_needed(x.value, consumer))
        return self._replace([producer, consumer], tuple(live), rank)

    def absorb(self, host: Step, consumer: Step, node: Node) -> None:
        """A library node takes the place of both."""
        self._remove(host)
        self._remove(consumer)
        inputs = list(map(self._root, node.inputs))
        self._add(Step(host.members + consumer.members, inputs, list(node.outputs), consumer.rank, node=node))

    def graph(self) -> Graph:
        views = defaultdict(list)
        for value, node in self._reshapes.items():
            views[self._root(value)].append(node)
        steps = {step.node or _closed(step): step for step in self}
        nodes = [view for root, each in views.items() if root not in self.producers for view in each]
        for node in steps:
            nodes += [node, *(view for y in node.outputs for view in views[y])]
        graph = replace(self._graph, nodes=tuple(nodes)).pruned()
        named = set(graph.nodes) - steps.keys()

        def with_operators(node: Node) -> Node:
            members = sorted(set(steps[node].members) - named, key=self._positions.__getitem__)
            named.update(members)
            return replace(node, operators=tuple(name for member in members for name in member.operators))

        return replace(graph, nodes=tuple(with_operators(node) if node in steps else node for node in graph.nodes))

    def _views(self, value: Value) -> Iterator[Node]:
        while node := self._reshapes.get(value):
            yield node
            value = node.inputs[0]

    def _root(self, value: Value) -> Value:
        return [value, *(view.inputs[0] for view in self._views(value))][-1]

    def _opened(self, node: Node) -> Step:
        members = [node, *(view for x in node.inputs for view in self._views(x))]
        inputs = list(map(self._root, node.inputs))
        step = Step(members, inputs, list(node.outputs), (self._positions[node],), node=node, parts=node.parts)
        problem = node.problem if isinstance(node.operation, Fused | Move | Resize) else None
        if fused := problem and expanded(problem):
            step.stores = _with_params(renamed(fused.stores, dict(enumerate(inputs)), dict(enumerate(node.outputs))))
            step.inputs = sources_of(step.stores)
            step.node = None if isinstance(node.operation, Fused) and step.inputs != list(node.inputs) else node
        return step

    def _between(self, producer: Step, consumer: Step) -> list[Step] | None:
        """What the consumer needs that now runs after the producer. None if it needs the producer by way of those."""
        found: dict[Step, None] = {}
        pending = [step for step in self.producers_of(consumer) if step is not producer]
        while pending:
            step = pending.pop()
            if step is producer or len(found) > _MOST_HOISTED:
                return None
            if step.rank > producer.rank and step not in found:
                found[step] = None
                pending += self.producers_of(step)
        return sorted(found, key=lambda step: step.rank)

    def _replace(self, old: Iterable[Step], stores: Stores, rank: tuple[int, ...]) -> Step:
        step = Step([], sources_of(stores), [x.value for x in stores], rank, stores)
        for each in old:
            self._remove(each)
            step.members += each.members
            step.parts = {**step.parts, **each.parts}
        self._add(step)
        return step

    def _add(self, step: Step) -> None:
        self._steps[step] = None
        self.producers |= dict.fromkeys(step.outputs, step)
        for x in step.inputs:
            self.readers[x][step] = None

    def _remove(self, step: Step) -> None:
        del self._steps[step]
        for y in step.outputs:
            del self.producers[y]
        for x in step.inputs:
            self.readers[x].pop(step, None)


def _with_params(stores: Stores) -> Stores:
    """A constant of one value is an argument, and no load."""
    numbers: dict[Expr, Expr] = {}
    for node in loads_in(stores):
        if (array := node.value[0].constant) is not None and array.size == 1:
            numbers[node] = param(array, node.dtype).cast(node.dtype)
    return substituted(stores, numbers) if numbers else stores


def _closed(step: Step) -> Node:
    positions = ({x: position for position, x in enumerate(values)} for values in (step.inputs, step.outputs))
    first, *others = (member.operation for member in step.members if not is_reshape(member))
    name = "fused_rows" if reduced_axes(step.stores) else "fused_pointwise"
    name = first.name if isinstance(first, Fused) and not others else name
    return Node(Fused(name, renamed(step.stores, *positions)), tuple(step.inputs), tuple(step.outputs), (), step.parts)
