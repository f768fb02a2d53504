"""A subgraph for given shapes: the graph that the engine runs, and what its inputs and outputs stand for."""

import numpy as np

from ..importer import Importer
from ..ir.graph import Graph, Node, Value
from ..ir.indexing import Shape
from ..ir.operations import Concat, Loop
from ..passes import Capabilities, optimized


class Entry:
    """The graph takes the inputs, then the state that it reads. It gives the `carried` tensors, the state that it
    writes, and last a flag for each of the `faults`, if any. With `traces` it is unfused and gives all tensors.
    """

    def __init__(
        self,
        importer: Importer,
        index: int,
        shapes: tuple[Shape, ...],
        state_shapes: tuple[tuple[str, Shape], ...],
        traces: bool,
    ) -> None:
        lowered = importer.lower(index, shapes, dict(state_shapes))
        context, subgraph = lowered.context, importer.file.subgraphs[index]
        self.lowered, self.traces = lowered, traces
        self.wanted = self.carried = list(subgraph.outputs)
        if traces:
            written = {*subgraph.inputs, *(index for operator in subgraph.operators for index in operator.outputs)}
            self.wanted = self.carried = sorted(i for i in written if subgraph.tensors[i].type != "resource")
        if lowered.remaining:
            needed = {*self.wanted, *(index for operator in lowered.remaining for index in operator.inputs)}
            self.carried = [i for i, value in lowered.tensors.items() if i in needed and value.constant is None]
        self.reads = {name: initial for name, (_, initial) in context.state_inputs.items()}
        self.writes = [
            name
            for name, x in context.state.items()
            if name not in self.reads or x is not context.state_inputs[name][0]
        ]
        self.writes *= context.file.changes_state
        self.faults = context.faults
        self.is_plain = not (self.reads or self.writes or self.faults or lowered.remaining)
        rewrites_flags = self.faults and any(isinstance(node.operation, Loop) for node in context.nodes)
        # A call of a steady entry is one launch, writes each flag once, and leaves its state in the shapes that it had.
        self.is_steady = not (lowered.remaining or rewrites_flags) and all(
            name in self.reads and context.state[name].shape == context.state_inputs[name][0].shape
            for name in self.writes
        )

    def graph(self, capabilities: Capabilities, stores_halves: bool = False) -> Graph:
        lowered, context = self.lowered, self.lowered.context
        inputs, nodes = (*lowered.inputs, *(value for value, _ in context.state_inputs.values())), list(context.nodes)
        outputs = [*(lowered.tensors[index] for index in self.carried), *(context.state[name] for name in self.writes)]
        if self.faults:
            outputs.append(Value((len(self.faults),), np.dtype(np.uint8)))
            nodes.append(Node(Concat(0), tuple(fault.flag for fault in self.faults), (outputs[-1],), ()))
        graph = Graph(inputs, tuple(nodes), tuple(outputs)).pruned()
        return graph if self.traces else optimized(graph, capabilities, stores_halves)
