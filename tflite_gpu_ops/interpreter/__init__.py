"""LiteRT's `interpreter` module, on this package's back ends. Mistakes raise the kinds of error that LiteRT raises."""

import enum
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..runtime.model import Model, runner_of
from .details import Details, operator_details, tensor_details
from .subgraph import SubgraphTensors

__all__ = ["Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]


class OpResolverType(enum.Enum):
    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> str:
    """Loads nothing, since an Interpreter ignores delegates."""
    return library


class Interpreter:
    """Takes LiteRT's arguments, and `load`'s keywords. The resolver names the arithmetic, unless `arithmetic` does.

    `num_threads` and the switches for LiteRT's delegates change nothing.
    """

    def __init__(
        self,
        model_path: str | os.PathLike | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: enum.Enum = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
        **options: Any,
    ) -> None:
        source = model_path or model_content
        if not source or (model_path and model_content):
            raise ValueError("pass one of model_path and model_content")
        if num_threads is not None and (not isinstance(num_threads, int) or num_threads < 1):
            raise ValueError(f"num_threads must be an int of at least 1, got {num_threads!r}")
        if experimental_delegates:
            warnings.warn("delegates are ignored: the model runs on the back end that this package picks", stacklevel=2)
        options.setdefault("arithmetic", _arithmetic(experimental_op_resolver_type))
        self.model = Model(source, **options)
        self._file = runner_of(self.model).file
        self._compresses_zero_points = experimental_compress_quantization_zero_points
        self._subgraphs = [
            SubgraphTensors(self.model, index, experimental_preserve_all_tensors)
            for index in range(len(self._file.subgraphs))
        ]
        self._main = self._subgraphs[0]

    def allocate_tensors(self) -> None:
        self._main.allocate()

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        """N in place of a leading 1 makes N independent runs, unless that axis is free and the graph mixes its rows."""
        self._main.resize(input_index, tensor_size, strict)

    def set_tensor(self, tensor_index: int, value: ArrayLike) -> None:
        self._main.write(tensor_index, value)

    def invoke(self) -> None:
        self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> np.ndarray:
        return self._subgraph(subgraph_index).view(tensor_index).copy()[()]

    def tensor(self, tensor_index: int) -> Callable[[], np.ndarray]:
        """The function gives the tensor's own buffer, and not a copy."""
        return functools.partial(self._main.view, tensor_index)

    def reset_all_variables(self) -> None:
        """As in LiteRT, resource variables keep their values. `model.reset_state()` resets those too."""
        runner_of(self.model).state.reset_variables(0)

    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def get_input_details(self) -> list[Details]:
        return [self._get_tensor_details(index, 0) for index in self._file.subgraphs[0].inputs]

    def get_output_details(self) -> list[Details]:
        return [self._get_tensor_details(index, 0) for index in self._file.subgraphs[0].outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        count = len(self._subgraph(subgraph_index).shapes)
        return [self._get_tensor_details(index, subgraph_index) for index in range(count)]

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        signatures = sorted(self._file.signatures.items())
        return {key: {"inputs": sorted(each.inputs), "outputs": sorted(each.outputs)} for key, each in signatures}

    def get_signature_runner(self, signature_key: str | None = None) -> "SignatureRunner":
        keys = list(self._file.signatures)
        key = keys[0] if signature_key is None and len(keys) == 1 else signature_key
        if key is None or key not in keys:
            raise ValueError(f"signature_key is {signature_key!r}, but the model's signatures are {keys}")
        return SignatureRunner(self, key)

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int) -> Details:
        subgraph = self._subgraph(subgraph_index)
        tensor = subgraph.described(tensor_index)
        return tensor_details(tensor, tensor_index, subgraph.shapes[tensor_index], self._compresses_zero_points)

    def _get_ops_details(self) -> list[Details]:
        """Private in LiteRT too, but many scripts call it."""
        main = self._file.subgraphs[0]
        return [operator_details(main, index) for index in range(len(main.operators))]

    def _subgraph(self, index: int) -> SubgraphTensors:
        if not 0 <= index < len(self._subgraphs):
            raise ValueError(f"subgraph_index is {index}, but the model has {len(self._subgraphs)} subgraph(s)")
        return self._subgraphs[index]


class SignatureRunner:
    """Called with arrays by name. It resizes its inputs to fit them."""

    def __init__(self, interpreter: Interpreter, signature_key: str) -> None:
        self._interpreter, self._signature = interpreter, interpreter._file.signatures[signature_key]

    def __call__(self, /, **inputs: ArrayLike) -> dict[str, np.ndarray]:
        index, indices = self._signature.subgraph, self._signature.inputs
        if inputs.keys() != indices.keys():
            raise ValueError(f"the signature takes {sorted(indices)}, but got {sorted(inputs)}")
        subgraph, arrays = self._interpreter._subgraph(index), {indices[k]: np.asarray(x) for k, x in inputs.items()}
        for tensor, x in arrays.items():
            subgraph.resize(tensor, x.shape, strict=False)
        subgraph.allocate()
        for tensor, x in arrays.items():
            subgraph.write(tensor, x)
        subgraph.invoke()
        return {name: self._interpreter.get_tensor(y, index) for name, y in sorted(self._signature.outputs.items())}

    def get_input_details(self) -> dict[str, Details]:
        return self._details(self._signature.inputs)

    def get_output_details(self) -> dict[str, Details]:
        return self._details(self._signature.outputs)

    def _details(self, indices: Mapping[str, int]) -> dict[str, Details]:
        describe = self._interpreter._get_tensor_details
        return {name: describe(index, self._signature.subgraph) for name, index in sorted(indices.items())}


def _arithmetic(resolver: enum.Enum) -> str:
    """By name, so that LiteRT's own enumeration serves too."""
    name = getattr(resolver, "name", None)
    if name not in OpResolverType.__members__:
        raise ValueError(f"experimental_op_resolver_type must be an OpResolverType, got {resolver!r}")
    if name == "BUILTIN_WITHOUT_DEFAULT_DELEGATES":
        message = "the kernels of LiteRT without its delegates have no profile, so the reference arithmetic runs"
        warnings.warn(message, stacklevel=3)
    return "xnnpack" if name in ("AUTO", "BUILTIN") else "reference"
