"""Saves a model as a float network that runs without this package, in the format that a path's extension names."""

import contextlib
import io
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import safetensors.torch
import torch

from ..convert.to_torch.interface import module_of
from ..convert.to_torch.network import Network
from ..convert.to_torch.readable import readable_module
from ..convert.to_torch.readable.source import source_of
from ..errors import BackendError
from ..files import check_destination, whole_file
from ..tensors import torch_dtype


def check_export(path: Path, source: Path) -> list[Path]:
    """Refuses what would fail after the work is done. Gives the files that `export` writes."""
    check_destination(path, tuple(_FORMATS), [source])
    if path.suffix.lower() == ".onnx" and not (find_spec("onnx") and find_spec("onnxscript")):
        raise BackendError("writing ONNX needs onnx and onnxscript: pip install 'tflite-gpu-ops[onnx]'")
    paths = _paths(path)
    for weights in paths[1:]:
        check_destination(weights, [weights.suffix], [source, path])
    return paths


def export(network: Network, path: Path) -> None:
    """Every input and output has the batch in front, which is free. No file is replaced until all are written."""
    contents = _FORMATS[path.suffix.lower() or ".pt2"](network)
    with contextlib.ExitStack() as stack:
        for each, content in zip(_paths(path), contents, strict=True):
            file = stack.enter_context(whole_file(each))
            file.write(content)
            file.flush()


def _paths(path: Path) -> list[Path]:
    return [path, path.with_suffix(".safetensors")] if path.suffix.lower() == ".py" else [path]


def _exported(module: torch.nn.Module, network: Network) -> torch.export.ExportedProgram:
    examples = tuple(torch.zeros(2, *network.sample_shape(x), dtype=torch_dtype(x.dtype)) for x in network.graph.inputs)
    free_axes = [{0: torch.export.Dim.DYNAMIC}] * len(examples)
    program = torch.export.export(module.eval().requires_grad_(False), examples, dynamic_shapes=free_axes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has the paths of the user's environment
    return program


def _program(network: Network) -> list[bytes]:
    content = io.BytesIO()  # torch's writer aborts the process when a write fails
    torch.export.save(_exported(module_of(network), network), content)
    return [content.getvalue()]


def _source(network: Network) -> list[bytes]:
    module = readable_module(network)
    return [source_of(module, network).encode(), safetensors.torch.save(module.state_dict())]


def _onnx(network: Network) -> list[bytes]:
    from .onnx_export import onnx_of

    return [onnx_of(_exported(readable_module(network), network), network.input_names, network.output_names)]


_FORMATS: dict[str, Callable[[Network], list[bytes]]] = {".pt2": _program, ".onnx": _onnx, ".py": _source}
