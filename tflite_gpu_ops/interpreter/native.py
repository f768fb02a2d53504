"""What scripts ask of `interpreter._interpreter`, which in LiteRT is the C++ object."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

if TYPE_CHECKING:
    from . import Interpreter


def _tensor_detail(key: str) -> Callable[..., Any]:
    return lambda self, index, subgraph_index=0: self._owner._get_tensor_details(index, subgraph_index)[key]


def _operator_detail(key: str) -> Callable[..., Any]:
    return lambda self, index: self._owner._get_op_details(index)[key]


class NativeInterpreter:
    NodeInputs = _operator_detail("inputs")
    NodeName = _operator_detail("op_name")
    NodeOutputs = _operator_detail("outputs")
    TensorName = _tensor_detail("name")
    TensorQuantization = _tensor_detail("quantization")
    TensorSize = _tensor_detail("shape")
    TensorSizeSignature = _tensor_detail("shape_signature")
    TensorSparsityParameters = _tensor_detail("sparsity_parameters")
    TensorType = _tensor_detail("dtype")

    def __init__(self, owner: "Interpreter") -> None:
        self._owner = owner

    def InputIndices(self) -> np.ndarray:
        return np.array(self._owner._file.subgraphs[0].inputs, np.int32)

    def OutputIndices(self) -> np.ndarray:
        return np.array(self._owner._file.subgraphs[0].outputs, np.int32)

    def NumNodes(self) -> int:
        return len(self._owner._file.subgraphs[0].operators)

    def NumSubgraphs(self) -> int:
        return self._owner.num_subgraphs()

    def NumTensors(self, subgraph_index: int = 0) -> int:
        return len(self._owner._subgraph(subgraph_index).shapes)

    def TensorQuantizationParameters(self, index: int, subgraph_index: int = 0) -> tuple:
        return tuple(self._owner._get_tensor_details(index, subgraph_index)["quantization_parameters"].values())

    def GetSignatureDefs(self) -> dict[str, dict[str, dict[str, int]]]:
        return self._owner._get_full_signature_list()

    def GetTensor(self, index: int, subgraph_index: int = 0) -> np.ndarray:
        return self._owner.get_tensor(index, subgraph_index)

    def SetNumThreads(self, count: int) -> None:
        """It changes nothing, like `num_threads`."""

    def tensor(self, base: object, index: int, subgraph_index: int = 0) -> np.ndarray:
        return self._owner._subgraph(subgraph_index).view(index)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"tflite-gpu-ops has no C++ interpreter, and so no _interpreter.{name}; call the Interpreter's own "
            "allocate_tensors, resize_tensor_input, set_tensor, invoke, reset_all_variables or get_signature_runner"
        )
