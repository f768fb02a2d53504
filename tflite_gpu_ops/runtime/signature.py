"""One of a file's named entry points, and what a call of it gives."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from .tensor_info import TensorInfo

if TYPE_CHECKING:
    from .model import Model


class Outputs(tuple[torch.Tensor, ...]):
    """A tuple that also takes the outputs' names as indices."""

    names: tuple[str, ...] = ()

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, str):
            return tuple.__getitem__(self, index)
        if index not in self.names:
            raise KeyError(f"there is no output {index!r}; the names are {', '.join(map(repr, self.names))}")
        return tuple.__getitem__(self, self.names.index(index))

    def __contains__(self, item: object) -> bool:
        return item in self.names if isinstance(item, str) else tuple.__contains__(self, item)

    def keys(self) -> tuple[str, ...]:
        return self.names

    def items(self) -> Iterator[tuple[str, torch.Tensor]]:
        return zip(self.names, self, strict=True)


class Signature:
    """Runs one subgraph. It shares its model's weights and state."""

    def __init__(self, model: "Model", name: str) -> None:
        self._model = model
        self.name = name

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return _under_keywords(self._model._runner.checkers[self.name].tensors)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return _under_keywords(self._model._runner.results[self.name])

    def __call__(self, /, *inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor | Outputs:
        results = self._model._call(self.name, inputs, named)
        if len(results) == 1:
            return results[0]
        return _named(results, [info.keyword for info in self._model._runner.results[self.name]])

    def __repr__(self) -> str:
        inputs, outputs = ([info.name for info in side] for side in (self.inputs, self.outputs))
        return f"Signature({self.name!r}: {inputs} -> {outputs})"


def _under_keywords(infos: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
    return tuple(replace(info, name=info.keyword) for info in infos)


def _named(tensors: Any, names: Sequence[str]) -> Outputs:
    outputs = Outputs(tensors)
    outputs.names = tuple(names)
    return outputs


pytree.register_pytree_node(
    Outputs,
    lambda outputs: (list(outputs), list(outputs.names)),
    _named,
    serialized_type_name="tflite_gpu_ops.Outputs",
    flatten_with_keys_fn=lambda outputs: (
        [(pytree.SequenceKey(n), y) for n, y in enumerate(outputs)],
        list(outputs.names),
    ),
)
torch.serialization.add_safe_globals([Outputs])
