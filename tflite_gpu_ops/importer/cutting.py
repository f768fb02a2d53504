"""Ends a subgraph at tensors of the caller's choice."""

import difflib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np

from .file import ModelFile, Operator, Signature, Subgraph, resource_name

Outputs = str | int | Sequence[str | int]

_LOGITS = "logits"
_SQUASHING = "SOFTMAX", "LOGISTIC"
_LOOKED_THROUGH = "QUANTIZE", "DEQUANTIZE", "CAST", "RESHAPE", "SQUEEZE", "EXPAND_DIMS"
_SUBGRAPH_FIELDS = "Subgraph", "SubgraphIndex", "SubgraphIndicesAsNumpy"


def cut(file: ModelFile, outputs: Outputs | None, subgraph: int = 0) -> ModelFile:
    """The file with `outputs` as that subgraph's results, and without the operators that they do not need.

    An output is a tensor's index, its name in the file or in a signature, or "logits". Inputs, the indices of tensors
    and subgraphs, and the signatures of other subgraphs stay. `None` leaves the file whole.
    """
    if outputs is None:
        return file
    old = file.subgraphs[subgraph]
    chosen = [pair for output in listed(outputs) for pair in _resolved(file, subgraph, output)]
    results = tuple(index for index, _ in chosen)
    others = _reachable(file, {0, *(signature.subgraph for signature in file.signatures.values())} - {subgraph})
    operators = _needed(file, old, results, _resources(file, others))
    used = {index for operator in operators for index in operator.inputs}
    # A variable that nothing reads any more would still count as state.
    tensors = (
        replace(x, is_variable=False) if x.is_variable and n not in used else x for n, x in enumerate(old.tensors)
    )
    kept = others | _reachable(file, (index for operator in operators for index in _called(operator)))
    if subgraph in kept:
        raise ValueError(f"subgraph {subgraph} cannot be cut, since an operator calls it")
    subgraphs = [each if n in kept else Subgraph((), (), (), ()) for n, each in enumerate(file.subgraphs)]
    subgraphs[subgraph] = replace(old, tensors=tuple(tensors), operators=operators, outputs=results)
    signatures = {
        name: _ending_in(signature, chosen, old) if signature.subgraph == subgraph else signature
        for name, signature in file.signatures.items()
    }
    return replace(file, subgraphs=tuple(subgraphs), signatures=signatures)


def origins(file: ModelFile, outputs: Outputs) -> list[int | None]:
    """For each result of the first subgraph once cut, the position of the output that it is, or has the logits of."""
    own = file.subgraphs[0].outputs
    heirs = (heir for output in listed(outputs) for _, heir in _resolved(file, 0, output))
    return [own.index(heir) if heir in own else None for heir in heirs]


def listed(outputs: Outputs) -> tuple[str | int, ...]:
    """`outputs` as a tuple of plain names and indices, which can be stored and compared."""
    is_many = isinstance(outputs, Iterable) and not isinstance(outputs, str | bytes)
    items: list = [*outputs] if is_many else [outputs]  # type: ignore[misc]
    if not items:
        raise ValueError("outputs must name at least one tensor")
    for item in items:
        if isinstance(item, bool) or not isinstance(item, str | Integral):
            raise TypeError(f"outputs must be names or indices of tensors, got {type(item).__name__}")
    return tuple(str(item) if isinstance(item, str) else int(item) for item in items)


def _resolved(file: ModelFile, number: int, output: str | int) -> list[tuple[int, int]]:
    """Each tensor that `output` means, with the tensor whose name in a signature it takes over."""
    subgraph = file.subgraphs[number]
    if output == _LOGITS:
        writers = {index: operator for operator in subgraph.operators for index in operator.outputs}
        pairs = [(logits_of(index, writers), index) for index in subgraph.outputs]
        if any(logits != index for logits, index in pairs):
            return pairs
    index = _named(file, number, output) if isinstance(output, str) else output
    if not 0 <= index < len(subgraph.tensors):
        raise ValueError(f"outputs: there is no tensor {index}; the indices are 0 to {len(subgraph.tensors) - 1}")
    tensor = subgraph.tensors[index]
    is_written = index in subgraph.inputs or any(index in operator.outputs for operator in subgraph.operators)
    if tensor.type == "resource" or not (is_written or tensor.data is not None):
        raise ValueError(f"outputs: tensor {index} ({tensor.name!r}) is no input, constant or result of an operator")
    return [(index, index)]


def _named(file: ModelFile, number: int, name: str) -> int:
    indices = defaultdict(list)
    for index, tensor in enumerate(file.subgraphs[number].tensors):
        indices[tensor.name].append(index)
    for signature in file.signatures.values():
        if signature.subgraph == number:
            indices.update({key: [index] for key, index in signature.outputs.items() if key not in indices})
    if len(indices.get(name, ())) > 1:
        raise ValueError(f"outputs: the tensors {indices[name]} are all named {name!r}; give the index of one")
    if name in indices:
        return indices[name][0]
    if name == _LOGITS:
        raise ValueError("outputs: no output ends in SOFTMAX, LOGISTIC or ARG_MAX, so there are no logits to cut at")
    close = [key for key in indices if name in key][:3] or difflib.get_close_matches(name, indices)
    advice = f"; close to it: {', '.join(map(repr, close))}" if close else ""
    raise ValueError(f"outputs: no tensor is named {name!r}{advice}")


def logits_of(output: int, writers: dict[int, Operator]) -> int:
    """An output with no such ending is left as it is. The ARG_MAX of a SOFTMAX has that SOFTMAX's logits."""
    logits = index = output
    for _ in writers:  # a damaged file may have a cycle
        operator = writers.get(index)
        if operator is None or min(operator.inputs[:1], default=-1) < 0:
            break
        index = operator.inputs[0]
        if operator.name in _SQUASHING:
            return index
        if operator.name == "ARG_MAX":
            logits = index
        elif operator.name not in _LOOKED_THROUGH:
            break
    return logits


def _ending_in(signature: Signature, chosen: list[tuple[int, int]], subgraph: Subgraph) -> Signature:
    keys = {index: key for key, index in signature.outputs.items()}
    outputs: dict[str, int] = {}
    for index, namesake in chosen:
        key = keys.get(namesake, subgraph.tensors[index].name)
        while key in outputs or (namesake not in keys and key in signature.outputs):
            key += f":{index}"
        outputs[key] = index
    return replace(signature, outputs=outputs)


def _needed(file: ModelFile, subgraph: Subgraph, results: Sequence[int], shared: set[Hashable]) -> tuple[Operator, ...]:
    """What computes the results, and what writes state that this reads in a later call, or that is `shared`."""
    handles = {y: resource_name(op) for op in subgraph.operators if op.name == "VAR_HANDLE" for y in op.outputs}
    reads: list[set[Hashable]] = []
    writers = defaultdict(list)
    for position, operator in enumerate(subgraph.operators):
        state = _resources(file, _reachable(file, _called(operator)))
        state |= {handles[index] for index in operator.inputs if index in handles}
        state |= {index for index in operator.inputs if index >= 0 and subgraph.tensors[index].is_variable}
        reads.append({*operator.inputs, *state})
        for written in (*operator.outputs, *(() if operator.name == "READ_VARIABLE" else state)):
            writers[written].append(position)
    pending, positions = [*results, *shared], set()
    while pending:
        for position in writers.pop(pending.pop(), ()):
            positions.add(position)
            pending += reads[position]
    return tuple(subgraph.operators[position] for position in sorted(positions))


def _resources(file: ModelFile, subgraphs: Iterable[int]) -> set[Hashable]:
    operators = (operator for index in subgraphs for operator in file.subgraphs[index].operators)
    return {resource_name(operator) for operator in operators if operator.name == "VAR_HANDLE"}


def _called(operator: Operator) -> list[int]:
    fields = (value for name, value in operator.options.items() if name.endswith(_SUBGRAPH_FIELDS))
    return [index for value in fields for index in np.ravel(value).tolist()]


def _reachable(file: ModelFile, roots: Iterable[int]) -> set[int]:
    pending, found = list(roots), set()
    while pending:
        index = pending.pop()
        if index not in found and 0 <= index < len(file.subgraphs):
            found.add(index)
            pending += (called for operator in file.subgraphs[index].operators for called in _called(operator))
    return found
