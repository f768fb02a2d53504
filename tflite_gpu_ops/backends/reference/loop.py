"""A loop over a batch. Samples that have stopped still go through the body, but keep their values."""

from collections.abc import Callable, Sequence

import torch

from ...ir.graph import Graph, Node, Value
from ...ir.operations import Fused, Loop, Problem, View
from ...tensors import torch_dtype, upload
from ..kernel import Kernel, Launch, Tensors
from .region import Region

Tensor = torch.Tensor


def looped(op: Loop, device: torch.device, kernel_of: Callable[[Problem], Kernel]) -> Callable[..., Tensors]:
    body = _Body(op.body, device, kernel_of)

    def run(*inputs: Tensor) -> Tensors:
        if op.has_condition and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("this model's control flow depends on the data, so it cannot be captured")
        samples = max(map(len, inputs))
        turn = torch.zeros(samples, dtype=torch.int32, device=device)
        # The carried values are overwritten, and the others are only read.
        held = [x.expand(samples, *x.shape[1:]).contiguous() for x in inputs]
        carried = [x.clone() for x in held[: op.carried]]
        launches, results = body.bound([turn, *carried, *held[op.carried :]])
        stacks = [y.new_empty(samples, op.turns, *y.shape[1:]) for y in results[op.carried :]]
        carry = _carrier(carried, results[: op.carried], op.has_condition)
        for number in range(op.turns):
            if op.has_condition and not carried[0].any():
                break
            turn.fill_(number)
            for launch in launches:
                launch()
            for stack, row in zip(stacks, results[op.carried :], strict=True):
                stack.select(1, number).copy_(row)
            carry()
        return [*carried, *stacks]

    return run


def _carrier(carried: Sequence[Tensor], results: Sequence[Tensor], is_masked: bool) -> Launch:
    pairs = [(_bytes_of(x), _bytes_of(y)) for x, y in zip(carried, results, strict=True)]
    # If a result is another carried value itself, all must be read before any is written.
    is_crossed = not {x.data_ptr() for x in carried}.isdisjoint(y.data_ptr() for y in results)

    def carry() -> None:
        if is_masked:
            goes_on = carried[0].reshape(-1, 1) != 0
            following = [torch.where(goes_on, new, old) for old, new in pairs]
        else:
            following = [new.clone() if is_crossed else new for _, new in pairs]
        for (old, _), new in zip(pairs, following, strict=True):
            old.copy_(new)

    return carry


def _bytes_of(x: Tensor) -> Tensor:
    """torch has no `where` for some dtypes."""
    return x.view(-1).view(torch.uint8).view(len(x), -1)


class _Body:
    def __init__(self, graph: Graph, device: torch.device, kernel_of: Callable[[Problem], Kernel]) -> None:
        self._graph = graph
        self._regions: dict[Node, Region] = {}
        self._kernels: dict[Node, Kernel] = {}
        for node in graph.nodes:
            if (problem := node.problem) and isinstance(node.operation, Fused):
                self._regions[node] = Region(node.operation, problem, device)
            elif problem:
                self._kernels[node] = kernel_of(problem)
                self._kernels[node].load(device)
        values = {*graph.outputs, *(x for node in graph.nodes for x in node.inputs)}
        self._constants = {x: upload(x.constant[None], device) for x in values if x.constant is not None}

    def bound(self, inputs: Sequence[Tensor]) -> tuple[list[Launch], list[Tensor]]:
        """The launches of a turn, and the tensors that then hold its results."""
        samples, launches = len(inputs[0]), []
        tensors: dict[Value, Tensor] = self._constants | dict(zip(self._graph.inputs, inputs, strict=True))
        for node in self._graph.nodes:
            operands = [tensors[x] for x in node.inputs]
            if isinstance(node.operation, View):
                tensors[node.output] = operands[0].view(samples, *node.output.shape)
                continue
            for y in node.outputs:
                tensors[y] = inputs[0].new_zeros((samples, *y.shape), dtype=torch_dtype(y.dtype))
            results = [tensors[y] for y in node.outputs]
            if node in self._regions:
                launches += self._regions[node].bound(operands, results)
            else:
                launches += self._kernels[node].bind(operands, results, None)
        return launches, [tensors[y] for y in self._graph.outputs]
