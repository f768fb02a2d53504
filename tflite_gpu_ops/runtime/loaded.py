"""A file with its options: everything about a model that needs no device."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

from ..arithmetic.profiles import PROFILES
from ..errors import ModelError
from ..graph.fusion import fuse
from ..graph.graph import Graph
from ..importer import Lowered, check_supported, lower, read_model
from ..limits import Limits
from ..operations import Shape
from ..reference import evaluate
from ..selectors import GpuInfo, Hints
from .batching import InputChecker
from .tensor_info import TensorInfo

_PRECISIONS = ("float32",)


@dataclass(frozen=True)
class Options:
    backend: str
    arithmetic: str
    precision: str
    limits: Limits
    gpu_info: GpuInfo | None = None
    hints: Hints | None = None

    def __post_init__(self) -> None:
        for name, known in ("arithmetic", tuple(PROFILES)), ("precision", _PRECISIONS):
            if getattr(self, name) not in known:
                raise ValueError(f"{name} is {getattr(self, name)!r}; this version has {', '.join(map(repr, known))}")
        if not isinstance(self.limits, Limits):
            raise TypeError(f"limits must be a tflite_gpu_ops.Limits, got {type(self.limits).__name__}")

    def stored(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))  # which leaves plain values only

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> Self:
        kinds = {"limits": Limits, "gpu_info": GpuInfo, "hints": Hints}
        return cls(**{**stored, **{name: kind(**stored[name]) for name, kind in kinds.items() if stored.get(name)}})


class GraphKey(NamedTuple):
    subgraph: int
    shapes: tuple[Shape, ...]
    traces: bool = False  # unfused, with every tensor as an output


class LoadedFile:
    def __init__(self, content: bytes, options: Options) -> None:
        self.content, self.options, self.file = content, options, read_model(content, options.limits)
        check_supported(self.file)
        self._declared: dict[int, Lowered] = {}
        entries = {0, *(signature.subgraph for signature in self.file.signatures.values())}
        output_shapes = {index: self._output_shapes(index) for index in entries}
        self.checkers: dict[str | None, InputChecker] = {}
        for name in None, *self.file.signatures:
            self.checkers[name] = InputChecker(self._input_infos(name), output_shapes[self.subgraph_index(name)])
        main = self.file.subgraphs[0]
        self.inputs = self._input_infos(None)
        outputs = zip(main.outputs, output_shapes[0], strict=True)
        self.outputs = tuple(TensorInfo.of(main.tensors[index], shape) for index, shape in outputs)

    def subgraph_index(self, signature: str | None) -> int:
        return 0 if signature is None else self.file.signatures[signature].subgraph

    def declared_key(self, index: int = 0) -> GraphKey:
        subgraph = self.file.subgraphs[index]
        return GraphKey(index, tuple(subgraph.tensors[tensor].shape for tensor in subgraph.inputs))

    def traced_tensors(self) -> list[int]:
        main = self.file.subgraphs[0]
        return sorted({*main.inputs, *(operator.outputs[0] for operator in main.operators)})

    def graph(self, key: GraphKey, fuses_fc_fc_add: bool = False) -> Graph:
        lowered = self._lower(key)
        if key.traces:
            return replace(lowered.graph, outputs=tuple(lowered.tensors[index] for index in self.traced_tensors()))
        return fuse(lowered.graph, fuses_fc_fc_add)

    def _lower(self, key: GraphKey) -> Lowered:
        if key.subgraph in self._declared and key.shapes == self.declared_key(key.subgraph).shapes:
            return self._declared[key.subgraph]
        profile, limits = PROFILES[self.options.arithmetic], self.options.limits
        return lower(self.file.subgraphs[key.subgraph], key.shapes, profile, limits, evaluate)

    def _output_shapes(self, index: int) -> list[Shape]:
        """Lowering now finds a file's faults at load. But the sizes that stand in for dynamic axes need not fit."""
        subgraph = self.file.subgraphs[index]
        if not subgraph.outputs:
            raise ModelError("the model has no outputs")
        try:
            self._declared[index] = self._lower(self.declared_key(index))
        except ModelError:
            if not any(subgraph.tensors[tensor].dynamic_axes - {0} for tensor in subgraph.inputs):
                raise
            return [subgraph.tensors[tensor].shape for tensor in subgraph.outputs]
        return [value.shape for value in self._declared[index].graph.outputs]

    def _input_infos(self, name: str | None) -> tuple[TensorInfo, ...]:
        index, signatures = self.subgraph_index(name), self.file.signatures
        subgraph = self.file.subgraphs[index]
        fitting = [signatures[name]] if name is not None else [s for s in signatures.values() if s.subgraph == 0]
        keywords = {index: keyword for signature in fitting[:1] for keyword, index in signature.inputs.items()}
        tensors = {index: subgraph.tensors[index] for index in subgraph.inputs}
        return tuple(TensorInfo.of(tensor, tensor.shape, keywords.get(index)) for index, tensor in tensors.items())
