"""What a caller sees of a subgraph: the signature that leads to it, and the names of its inputs and outputs."""

from collections.abc import Sequence

from ..importer import ModelFile
from ..importer.file import Signature
from ..ir.indexing import Shape
from .tensor_info import TensorInfo, keywords


def subgraph_of(file: ModelFile, signature: str | None) -> int:
    if signature is None:
        return 0
    if signature not in file.signatures:
        known = ", ".join(map(repr, file.signatures)) or "none"
        raise ValueError(f"the model has no signature {signature!r}; it has {known}")
    return file.signatures[signature].subgraph


def tensor_infos(file: ModelFile, name: str | None, output_shapes: Sequence[Shape]) -> list[tuple[TensorInfo, ...]]:
    """Of the inputs, and of the outputs. With no name, any signature of the first subgraph gives the keywords."""
    index = subgraph_of(file, name)
    subgraph = file.subgraphs[index]
    fitting = (each for key, each in file.signatures.items() if each.subgraph == index and name in (None, key))
    signature = next(fitting, Signature(index, {}, {}))
    input_shapes = [subgraph.tensors[tensor].shape for tensor in subgraph.inputs]
    sides = (signature.inputs, subgraph.inputs, input_shapes), (signature.outputs, subgraph.outputs, output_shapes)
    return [
        tuple(map(TensorInfo.of, (subgraph.tensors[i] for i in indices), shapes, keywords(names, indices, subgraph)))
        for names, indices, shapes in sides
    ]


def output_positions(file: ModelFile, name: str, results: Sequence[TensorInfo]) -> dict[str, int]:
    """Where each name of a signature's outputs is among its results."""
    signature = file.signatures[name]
    places = {index: position for position, index in enumerate(file.subgraphs[signature.subgraph].outputs)}
    positions = {info.keyword: position for position, info in enumerate(results)}
    second_names = (key for key, index in signature.outputs.items() if key not in positions and index in places)
    return positions | {key: places[signature.outputs[key]] for key in second_names}
