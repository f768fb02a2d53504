"""One of a file's named entry points, and what a call of it gives."""

from collections.abc import Iterable, KeysView, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from .tensor_info import TensorInfo

if TYPE_CHECKING:
    from .model import Model


class Outputs(tuple[torch.Tensor, ...]):
    """A tuple that also takes the outputs' names as indices."""

    positions: dict[str, int]  # one tensor may have several names

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, str):
            return super().__getitem__(index)
        if index not in self.positions:
            raise KeyError(f"there is no output {index!r}; the names are {', '.join(map(repr, self.positions))}")
        return super().__getitem__(self.positions[index])

    def __contains__(self, item: object) -> bool:
        return item in self.positions if isinstance(item, str) else super().__contains__(item)

    def keys(self) -> KeysView[str]:
        return self.positions.keys()

    def items(self) -> list[tuple[str, torch.Tensor]]:
        return [(name, self[name]) for name in self.positions]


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
        return self._presented(self._model._call(self.name, inputs, named))

    def in_place(self, /, *inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor | Outputs:
        """A call that may write an output over the input that it updates, so that a decoder's caches are not copied."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self(*inputs, **named)
        return self._presented(self._model._runner.call(self.name, inputs, named, in_place=True))

    def _presented(self, results: Sequence[torch.Tensor]) -> torch.Tensor | Outputs:
        if len(results) == 1:
            return results[0]
        return _named(results, self._model._runner.positions[self.name])

    def __repr__(self) -> str:
        inputs, outputs = ([info.name for info in side] for side in (self.inputs, self.outputs))
        return f"Signature({self.name!r}: {inputs} -> {outputs})"


def _under_keywords(infos: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
    return tuple(replace(info, name=info.keyword) for info in infos)


def _named(tensors: Iterable[torch.Tensor], positions: Mapping[str, int] | Iterable[tuple[str, int]]) -> Outputs:
    outputs = Outputs(tensors)
    outputs.positions = dict(positions)
    return outputs


pytree.register_pytree_node(
    Outputs,
    lambda outputs: (list(outputs), list(outputs.positions.items())),
    _named,
    serialized_type_name="tflite_gpu_ops.Outputs",
    flatten_with_keys_fn=lambda outputs: (
        [(pytree.SequenceKey(position), y) for position, y in enumerate(outputs)],
        list(outputs.positions.items()),
    ),
)
torch.serialization.add_safe_globals([Outputs])
