"""LiteRT's `interpreter` module, on this package's back ends. Mistakes raise the kinds of error that LiteRT raises."""

import enum
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from ..dropin import installed_options
from ..runtime.host import host_profile
from ..runtime.model import Model, runner_of
from .details import Details, operator_details, tensor_details
from .forks import options_for_this_process
from .native import NativeInterpreter
from .subgraph import SubgraphTensors

__all__ = ["Delegate", "Interpreter", "InterpreterWithCustomOps", "OpResolverType", "SignatureRunner", "load_delegate"]


class OpResolverType(enum.Enum):
    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


@dataclass(eq=False)
class Delegate:
    """It loads nothing, since an Interpreter ignores delegates."""

    library: str
    options: Mapping[str, Any] | None = None


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> Delegate:
    return Delegate(library, options)


class Interpreter:
    """Takes LiteRT's arguments, and `load`'s keywords. Those given to `install` are their defaults.

    The arithmetic is that of the resolver on this machine, unless `arithmetic` names one.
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
        options = installed_options | options
        options["arithmetic"] = _arithmetic(experimental_op_resolver_type, options.get("arithmetic"))
        self.model = open_model(source, options)
        self._delegates = list(experimental_delegates or ())
        self._file = runner_of(self.model).file
        self._compresses_zero_points = experimental_compress_quantization_zero_points
        self._subgraphs = [
            SubgraphTensors(self.model, index, experimental_preserve_all_tensors)
            for index in range(len(self._file.subgraphs))
        ]
        self._main = self._subgraphs[0]

    @property
    def experimental_compress_quantization_zero_points(self) -> bool:
        return self._compresses_zero_points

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
        self._main.reset_variables()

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
        signatures = self._get_full_signature_list().items()
        return {key: {side: list(indices) for side, indices in each.items()} for key, each in signatures}

    def get_signature_runner(self, signature_key: str | None = None) -> "SignatureRunner":
        if signature_key is None and len(self._file.signatures) == 1:
            (signature_key,) = self._file.signatures
        return SignatureRunner(self, signature_key)

    # From here to _native_handle, the names are private in LiteRT too, but scripts use them.

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        tensor_index = int(tensor_index)
        subgraph = self._subgraph(subgraph_index)
        tensor = subgraph.described(tensor_index)
        return tensor_details(tensor, tensor_index, subgraph.shapes[tensor_index], self._compresses_zero_points)

    def _get_op_details(self, op_index: int) -> Details:
        main = self._file.subgraphs[0]
        if not 0 <= op_index < len(main.operators):
            raise ValueError(f"there is no operator {op_index}; the indices are 0 to {len(main.operators) - 1}")
        return operator_details(main, int(op_index))

    def _get_ops_details(self) -> list[Details]:
        return [self._get_op_details(index) for index in range(len(self._file.subgraphs[0].operators))]

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {"inputs": dict(sorted(each.inputs.items())), "outputs": dict(sorted(each.outputs.items()))}
            for key, each in sorted(self._file.signatures.items())
        }

    def _safe_to_run(self) -> bool:
        """Always, since an array from `tensor()` keeps its memory alive."""
        return True

    def _ensure_safe(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        """A subclass may use these two names for its own ends, so they are no properties."""
        if name == "_interpreter":
            return NativeInterpreter(self)
        if name == "_signature_defs":
            return self.get_signature_list()
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)

    def _native_handle(self) -> NoReturn:
        raise RuntimeError(
            "tflite-gpu-ops has no C++ interpreter to hand to native code; use set_tensor, invoke and get_tensor"
        )

    def _subgraph(self, index: int) -> SubgraphTensors:
        if not 0 <= index < len(self._subgraphs):
            raise ValueError(f"subgraph_index is {index}, but the model has {len(self._subgraphs)} subgraph(s)")
        return self._subgraphs[index]


class InterpreterWithCustomOps(Interpreter):
    """The registerers add kernels to LiteRT's C++ interpreter, so they are not called.

    A file that needs one of their operators is refused, until `register_custom_op` serves it.
    """

    def __init__(self, custom_op_registerers: Sequence[Any] | None = None, **arguments: Any) -> None:
        self._custom_op_registerers = custom_op_registerers or []
        super().__init__(**arguments)


class SignatureRunner:
    """Called with arrays by name. It resizes its inputs to fit them."""

    def __init__(self, interpreter: Interpreter, signature_key: str | None) -> None:
        signatures = interpreter._get_full_signature_list()
        if signature_key is None or signature_key not in signatures:
            raise ValueError(f"signature_key is {signature_key!r}, but the model's signatures are {list(signatures)}")
        # These have LiteRT's names and types, since quantizers and text generators read them.
        self._interpreter = interpreter
        self._signature_key = signature_key
        self._signature_def = signatures[signature_key]
        self._subgraph_index = interpreter._file.signatures[signature_key].subgraph
        self._inputs = self._signature_def["inputs"]
        self._outputs = self._signature_def["outputs"].items()

    def __call__(self, /, **inputs: ArrayLike) -> dict[str, np.ndarray]:
        index, indices = self._subgraph_index, self._inputs
        if inputs.keys() != indices.keys():
            raise ValueError(f"the signature takes {sorted(indices)}, but got {sorted(inputs)}")
        subgraph, arrays = self._interpreter._subgraph(index), {indices[k]: np.asarray(x) for k, x in inputs.items()}
        for tensor, x in arrays.items():
            subgraph.resize(tensor, x.shape, strict=False)
        subgraph.allocate()
        for tensor, x in arrays.items():
            subgraph.write(tensor, x)
        subgraph.invoke()
        return {name: self._interpreter.get_tensor(y, index) for name, y in self._outputs}

    def get_input_details(self) -> dict[str, Details]:
        return self._details(self._inputs)

    def get_output_details(self) -> dict[str, Details]:
        return self._details(dict(self._outputs))

    def _details(self, indices: Mapping[str, int]) -> dict[str, Details]:
        describe = self._interpreter._get_tensor_details
        return {name: describe(index, self._subgraph_index) for name, index in indices.items()}


def open_model(source: Any, options: dict[str, Any]) -> Model:
    if options.get("signature") is not None:
        raise ValueError("an Interpreter has all signatures, so it takes no signature=; call get_signature_runner")
    return Model(source, **options_for_this_process(options))


def _arithmetic(resolver: enum.Enum, chosen: str | None) -> str:
    """By name, so that LiteRT's own enumeration serves too."""
    if getattr(resolver, "name", None) not in OpResolverType.__members__:
        raise ValueError(f"experimental_op_resolver_type must be an OpResolverType, got {resolver!r}")
    if chosen is not None:
        return chosen
    if (profile := host_profile(resolver.name)) is None:
        message = "the kernels of LiteRT without its delegates have no profile, so the reference arithmetic runs"
        warnings.warn(message, stacklevel=3)
    return profile or "reference"
