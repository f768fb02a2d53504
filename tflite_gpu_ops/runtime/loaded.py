"""A file with its options: everything about a model that needs no device."""

import functools
import json
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from ..backends.placement import Placement
from ..backends.reference import evaluate
from ..errors import ModelError
from ..importer import Importer, check_supported, read_model
from ..importer.metadata import Metadata, read_metadata
from ..ir.graph import Graph
from ..ir.operations import Shape
from ..limits import Limits
from ..passes import Capabilities
from ..quantization.profiles import PROFILES
from ..selectors import GpuInfo, Hints
from .batching import InputChecker
from .entry import Entry, GraphKey
from .free_axis import FreeAxis
from .tensor_info import TensorInfo

_PRECISIONS = "float32", "float16"
_MAX_ENTRIES = 8


@dataclass(frozen=True)
class Options:
    backend: str
    arithmetic: str
    precision: str
    limits: Limits
    gpu_info: GpuInfo | None = None
    hints: Hints | None = None
    opencl_device: str | None = None  # its label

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


class LoadedFile:
    def __init__(self, content: bytes, options: Options) -> None:
        self.content, self.options, self.file = content, options, read_model(content, options.limits)
        check_supported(self.file)
        self._importer = Importer(self.file, PROFILES[options.arithmetic], options.limits, evaluate)
        self.initial_state = self._importer.initial_state
        self._entries: dict[GraphKey, Entry] = {}
        self._warned: set[str] = set()
        self.free_axis = FreeAxis(self.file, options.limits, lambda *key: self.entry(GraphKey(*key)).lowered)
        entries = {0, *(signature.subgraph for signature in self.file.signatures.values())}
        output_shapes = {index: self._output_shapes(index) for index in entries}
        self.checkers: dict[str | None, InputChecker] = {}
        for name in None, *self.file.signatures:
            index = self.subgraph_index(name)
            is_batch = functools.partial(self.free_axis.is_batch, index)
            self.checkers[name] = InputChecker(self._input_infos(name), output_shapes[index], is_batch)
        main = self.file.subgraphs[0]
        self.inputs = self._input_infos(None)
        outputs = zip(main.outputs, output_shapes[0], strict=True)
        self.outputs = tuple(TensorInfo.of(main.tensors[index], shape) for index, shape in outputs)

    @functools.cached_property
    def metadata(self) -> Metadata | None:
        return read_metadata(self.content)

    def subgraph_index(self, signature: str | None) -> int:
        return 0 if signature is None else self.file.signatures[signature].subgraph

    def declared_key(self, index: int = 0) -> GraphKey:
        subgraph = self.file.subgraphs[index]
        return GraphKey(index, tuple(subgraph.tensors[tensor].shape for tensor in subgraph.inputs))

    def entry(self, key: GraphKey) -> Entry:
        if (entry := self._entries.get(key)) is None:
            entry = Entry(self._importer.lower(key.subgraph, key.shapes, dict(key.state_shapes)), key.traces)
            self._entries = dict([*self._entries.items(), (key, entry)][-_MAX_ENTRIES:])
        return entry

    @property
    def declared_entry(self) -> Entry:
        return self.entry(self.declared_key())

    def graph(self, placement: Placement, key: GraphKey) -> Graph:
        capabilities = Capabilities(evaluate, placement.rules.fuses_fc_fc_add, placement.supports)
        return self.entry(key).graph(capabilities, self.options.precision == "float16")

    def warn_of_approximations(self, entry: Entry) -> None:
        for name in sorted(entry.lowered.context.approximated - self._warned):
            self._warned.add(name)
            arithmetic = self.options.arithmetic
            warnings.warn(
                f"{name}: the {arithmetic!r} runtime refuses it as this file has it, or its bits cannot be promised, "
                "so it runs with the reference arithmetic",
                stacklevel=2,
            )

    def _output_shapes(self, index: int) -> list[Shape]:
        """Lowering now finds a file's faults at load. But the sizes that stand in for dynamic axes need not fit."""
        subgraph = self.file.subgraphs[index]
        if not subgraph.outputs and index == 0:
            raise ModelError("the model has no outputs")
        values = {}
        try:
            entry = self.entry(self.declared_key(index))
        except ModelError:
            inputs = (subgraph.tensors[tensor] for tensor in subgraph.inputs)
            if not any(x.dynamic_axes - {0} or (x.dynamic_axes and len(x.shape) == 1) for x in inputs):
                raise
        else:
            values = entry.lowered.tensors
            self.warn_of_approximations(entry)
        return [values.get(tensor, subgraph.tensors[tensor]).shape for tensor in subgraph.outputs]

    def _input_infos(self, name: str | None) -> tuple[TensorInfo, ...]:
        index, signatures = self.subgraph_index(name), self.file.signatures
        subgraph = self.file.subgraphs[index]
        fitting = [signatures[name]] if name is not None else [s for s in signatures.values() if s.subgraph == 0]
        keywords = {index: keyword for signature in fitting[:1] for keyword, index in signature.inputs.items()}
        tensors = {index: subgraph.tensors[index] for index in subgraph.inputs}
        return tuple(TensorInfo.of(tensor, tensor.shape, keywords.get(index)) for index, tensor in tensors.items())
