"""LiteRT's `compiled_model` module, on this package's back ends. As there, most mistakes raise RuntimeError."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

import numpy as np

from ..errors import ModelError
from ..importer import ModelFile
from ..runtime.model import Model
from . import Interpreter, OpResolverType
from .compiled_options import (
    CpuKernelMode,
    CpuOptions,
    Environment,
    EnvironmentOptions,
    GpuOptions,
    HardwareAccelerator,
    IntelOpenVinoOptions,
    Options,
    QualcommOptions,
)
from .details import Details
from .subgraph import SubgraphTensors
from .tensor_buffer import TensorBuffer

__all__ = [
    "CompiledModel",
    "CpuKernelMode",
    "CpuOptions",
    "Environment",
    "EnvironmentOptions",
    "GpuOptions",
    "HardwareAccelerator",
    "IntelOpenVinoOptions",
    "Options",
    "QualcommOptions",
    "TensorBuffer",
]

_PLACEHOLDER = "<placeholder signature>"  # LiteRT's key for a file that has no signature
_HOST_MEMORY = 1  # among LiteRT's types of buffer
_RESOLVERS = {
    None: OpResolverType.AUTO,
    CpuKernelMode.DELEGATE: OpResolverType.AUTO,
    CpuKernelMode.REFERENCE: OpResolverType.BUILTIN_REF,
    CpuKernelMode.BUILTIN: OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
}

Side = Literal["input", "output"]
T = TypeVar("T")


@dataclass(frozen=True)
class _Signature:
    key: str
    subgraph: int
    tensors: dict[Side, list[tuple[str, int]]]  # names and indices, in the subgraph's order

    def names(self, side: Side) -> list[str]:
        return [name for name, _ in self.tensors[side]]

    def index_at(self, side: Side, position: int) -> int:
        return _item(self.tensors[side], position, side)[1]

    def position_of(self, side: Side, name: str, error: type[Exception] = RuntimeError) -> int:
        if name not in self.names(side):
            raise error(f"there is no {side} {name!r}; those of {self.key!r} are {self.names(side)}")
        return self.names(side).index(name)


class CompiledModel:
    """`from_file` and `from_buffer` make one. They take LiteRT's arguments, and `load`'s keywords."""

    def __init__(self, interpreter: Interpreter, environment: Environment) -> None:
        self._open: Interpreter | None = interpreter
        self._signatures = _signatures(interpreter._file)
        self.environment = environment

    @classmethod
    def from_file(
        cls,
        model_path: str | os.PathLike,
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
        **load_options: Any,
    ) -> Self:
        interpreter = _open(hardware_accel, options, model_path=os.fspath(model_path), **load_options)
        return cls(interpreter, environment or Environment.create())

    @classmethod
    def from_buffer(
        cls,
        model_data: bytes,
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
        **load_options: Any,
    ) -> Self:
        interpreter = _open(hardware_accel, options, model_content=model_data, **load_options)
        return cls(interpreter, environment or Environment.create())

    @property
    def model(self) -> Model:
        return self._interpreter.model

    def close(self) -> None:
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def is_fully_accelerated(self) -> bool:
        """Whether no step of the first subgraph runs as plain torch."""
        return all(step.backend != "reference" for step in self.model.steps())

    def get_num_signatures(self) -> int:
        return len(self._signatures)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {each.key: {"inputs": each.names("input"), "outputs": each.names("output")} for each in self._signatures}

    def get_signature_by_index(self, index: int) -> dict[str, Any]:
        key = self._at(index).key
        return {"key": key, **self.get_signature_list()[key]}

    def get_signature_index(self, key: str) -> int:
        """An empty key names the first signature, and an unknown one gives -1."""
        return next((index for index, each in enumerate(self._signatures) if key in (each.key, "")), -1)

    def get_input_tensor_details(self, signature_key: str) -> dict[str, Details]:
        return self._details(self._named(signature_key), "input")

    def get_output_tensor_details(self, signature_key: str) -> dict[str, Details]:
        return self._details(self._named(signature_key), "output")

    def get_input_buffer_requirements(self, input_index: int, signature_index: int = 0) -> dict[str, Any]:
        return self._requirements(self._at(signature_index), "input", input_index)

    def get_output_buffer_requirements(self, output_index: int, signature_index: int = 0) -> dict[str, Any]:
        return self._requirements(self._at(signature_index), "output", output_index)

    def create_input_buffers(self, signature_index: int) -> list[TensorBuffer]:
        return self._buffers(self._at(signature_index), "input")

    def create_output_buffers(self, signature_index: int) -> list[TensorBuffer]:
        return self._buffers(self._at(signature_index), "output")

    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        signature = self._named(signature_key)
        return self._buffer(signature, "input", signature.position_of("input", input_name))

    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        signature = self._named(signature_key)
        return self._buffer(signature, "output", signature.position_of("output", output_name))

    def resize_input_tensor(
        self, input_index: int, dims: Sequence[int], signature_index: int = 0, strict: bool = True
    ) -> None:
        """With `strict=False`, N in place of a leading 1 makes N independent runs."""
        signature = self._at(signature_index)
        try:
            self._tensors(signature).resize(signature.index_at("input", input_index), list(dims), strict)
        except ValueError as error:
            raise RuntimeError(str(error)) from None

    def resize_input_tensor_by_name(
        self, signature_key: str, input_name: str, dims: Sequence[int], strict: bool = True
    ) -> None:
        position = self._named(signature_key, ValueError).position_of("input", input_name, ValueError)
        self.resize_input_tensor(position, dims, self.get_signature_index(signature_key), strict)

    def run_by_index(
        self, signature_index: int, input_buffers: Sequence[TensorBuffer], output_buffers: Sequence[TensorBuffer]
    ) -> None:
        signature = self._at(signature_index)
        inputs = _in_order(signature, "input", input_buffers)
        self._run(signature, inputs, _in_order(signature, "output", output_buffers))

    def run_by_name(
        self, signature_key: str, input_map: Mapping[str, TensorBuffer], output_map: Mapping[str, TensorBuffer]
    ) -> None:
        """As in LiteRT, inputs may be left out and other names are passed over. Such an input keeps its values."""
        signature = self._named(signature_key)
        if missing := [name for name in signature.names("output") if name not in output_map]:
            raise RuntimeError(f"output_map has no buffer for {missing}")
        inputs = [(index, input_map[name]) for name, index in signature.tensors["input"] if name in input_map]
        self._run(signature, inputs, [(index, output_map[name]) for name, index in signature.tensors["output"]])

    @property
    def _interpreter(self) -> Interpreter:
        if self._open is None:
            raise RuntimeError("this CompiledModel is closed")
        return self._open

    def _at(self, index: int) -> _Signature:
        return _item(self._signatures, index, "signature")

    def _named(self, key: str, error: type[Exception] = RuntimeError) -> _Signature:
        if (index := self.get_signature_index(key)) < 0:
            raise error(f"there is no signature {key!r}; the model's are {list(self.get_signature_list())}")
        return self._signatures[index]

    def _tensors(self, signature: _Signature) -> SubgraphTensors:
        return self._interpreter._subgraph(signature.subgraph)

    def _describe(self, signature: _Signature, side: Side, position: int) -> Details:
        tensors = self._tensors(signature)
        index = signature.index_at(side, position)
        if side == "output":  # its shape follows from the inputs'
            tensors.allocate()
        tensor = tensors.described(index)
        return {"name": tensor.name, "index": index, "dtype": tensor.dtype.name, "shape": list(tensors.shapes[index])}

    def _details(self, signature: _Signature, side: Side) -> dict[str, Details]:
        return {name: self._describe(signature, side, position) for position, name in enumerate(signature.names(side))}

    def _requirements(self, signature: _Signature, side: Side, position: int) -> dict[str, Any]:
        details = self._describe(signature, side, position)
        size = math.prod(details["shape"]) * np.dtype(details["dtype"]).itemsize
        return {"buffer_size": size, "supported_types": [_HOST_MEMORY]}

    def _buffer(self, signature: _Signature, side: Side, position: int) -> TensorBuffer:
        details = self._describe(signature, side, position)
        return TensorBuffer(np.zeros(details["shape"], details["dtype"]))

    def _buffers(self, signature: _Signature, side: Side) -> list[TensorBuffer]:
        return [self._buffer(signature, side, position) for position in range(len(signature.tensors[side]))]

    def _run(
        self,
        signature: _Signature,
        inputs: Sequence[tuple[int, TensorBuffer]],
        outputs: Sequence[tuple[int, TensorBuffer]],
    ) -> None:
        tensors = self._tensors(signature)
        for index, buffer in *inputs, *outputs:
            _check_type(tensors, index, buffer)
        for index, buffer in inputs:
            _fit_input(tensors, index, buffer.array)
        tensors.allocate()
        for index, buffer in inputs:
            tensors.write(index, buffer.array.reshape(tensors.shapes[index]))
        tensors.invoke()
        for index, buffer in outputs:
            buffer.write(tensors.view(index))


def _open(accelerators: HardwareAccelerator | None, options: Options | None, **arguments: Any) -> Interpreter:
    if accelerators is not None and options is not None:
        raise ValueError("pass hardware_accel or options, and not both")
    mode = options.cpu_options.kernel_mode if options else None
    if mode not in _RESOLVERS:
        raise ValueError(f"kernel_mode must be a CpuKernelMode, got {mode!r}")
    try:
        return Interpreter(experimental_op_resolver_type=_RESOLVERS[mode], **arguments)
    except ModelError as error:
        raise RuntimeError(str(error)) from error


def _signatures(file: ModelFile) -> list[_Signature]:
    if not file.signatures:
        main = file.subgraphs[0]
        inputs, outputs = ([(main.tensors[i].name, i) for i in side] for side in (main.inputs, main.outputs))
        return [_Signature(_PLACEHOLDER, 0, {"input": inputs, "output": outputs})]
    signatures = []
    for key, each in file.signatures.items():
        subgraph = file.subgraphs[each.subgraph]
        inputs = _sorted_like(each.inputs, subgraph.inputs)
        outputs = _sorted_like(each.outputs, subgraph.outputs)
        signatures.append(_Signature(key, each.subgraph, {"input": inputs, "output": outputs}))
    return signatures


def _sorted_like(indices: Mapping[str, int], order: Sequence[int]) -> list[tuple[str, int]]:
    positions = {index: position for position, index in enumerate(order)}
    return sorted(indices.items(), key=lambda item: positions.get(item[1], len(order)))


def _item(items: Sequence[T], index: int, kind: str) -> T:
    if not 0 <= index < len(items):
        raise RuntimeError(f"there is no {kind} {index}; the indices are 0 to {len(items) - 1}")
    return items[index]


def _in_order(signature: _Signature, side: Side, buffers: Sequence[TensorBuffer]) -> list[tuple[int, TensorBuffer]]:
    if len(buffers) != len(signature.tensors[side]):
        raise RuntimeError(f"the {side}s are {signature.names(side)}, but {side}_buffers holds {len(buffers)}")
    return [(index, buffer) for (_, index), buffer in zip(signature.tensors[side], buffers, strict=True)]


def _check_type(tensors: SubgraphTensors, index: int, buffer: TensorBuffer) -> None:
    tensor = tensors.described(index)
    if not isinstance(buffer, TensorBuffer):
        raise TypeError(
            f"{tensor.name!r} needs this package's TensorBuffer, such as create_input_buffers makes, "
            f"but got {type(buffer).__module__}.{type(buffer).__name__}"
        )
    if buffer.array.dtype != tensor.dtype:
        raise RuntimeError(f"{tensor.name!r} is {tensor.dtype}, but its buffer is {buffer.array.dtype}")


def _fit_input(tensors: SubgraphTensors, index: int, array: np.ndarray) -> None:
    """As in LiteRT, dynamic axes follow the buffer. A flat buffer of the right size serves any shape."""
    shape = tensors.shapes[index]
    if array.shape not in (shape, (math.prod(shape),)):
        try:
            tensors.resize(index, array.shape, strict=True)
        except RuntimeError:
            name = tensors.described(index).name
            raise RuntimeError(f"{name!r} has the shape {list(shape)}, but its buffer {list(array.shape)}") from None
