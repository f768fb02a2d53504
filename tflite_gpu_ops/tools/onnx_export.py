"""An exported program as ONNX. It needs the `onnx` extra."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from onnxscript import opset18

from ..convert.to_torch.readable.names import distinct
from ..errors import ModelError

_OPSET = 18
_LARGEST = 2**31 - 2**26  # protobuf's limit, less room for the graph


def onnx_of(program: torch.export.ExportedProgram, inputs: Sequence[str], outputs: Sequence[str]) -> bytes:
    """`inputs` and `outputs` are names. The first axis of each is "batch"."""
    if (size := sum(x.nbytes for x in program.state_dict.values())) > _LARGEST:
        raise ModelError(
            f"its weights take {size:,} bytes in float32, more than an .onnx file holds; write .pt2 or .py"
        )
    try:
        with _quiet_exporter():
            converted = torch.onnx.export(
                program,
                opset_version=_OPSET,
                dynamic_shapes=[{0: "batch"}] * len(inputs),
                custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0][:200]
        raise ModelError(f"torch cannot write this network as ONNX: {cause}") from error
    assert converted is not None
    _rename(converted.model.graph, [name or "tensor" for name in (*inputs, *outputs)])
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # they may have the paths of the user's environment
    return converted.model_proto.SerializeToString()


def _rename(graph: Any, names: Sequence[str]) -> None:
    """Of the inputs and outputs. The exporter's own option would let them clash with its names, such as "softmax"."""
    ends = [*graph.inputs, *graph.outputs]
    weights = list(graph.initializers.values())
    inner = [
        x for x in (*weights, *(y for node in graph.all_nodes() for y in node.outputs)) if x.name and x not in ends
    ]
    graph.initializers.clear()  # they are listed by name
    for value, name in zip((*ends, *inner), distinct([*names, *(x.name for x in inner)], ()), strict=True):
        value.name = name
    for value in weights:
        graph.register_initializer(value)


def _stable_sort(x: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """torch's exporter lacks it, though ONNX's TopK keeps equal values in order."""
    axis = dim % len(x.shape)
    return opset18.TopK(x, opset18.Shape(x, start=axis, end=axis + 1), axis=axis, largest=descending)


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It reports on its own parts, such as torchvision's operators, which mean nothing to a user."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
