"""The tensors of one subgraph as an Interpreter shows them: numpy buffers, whose first axis also holds the batch."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..errors import ModelError
from ..importer import BadValueError, Tensor
from ..ir.indexing import Shape
from ..runtime.batching import Batch
from ..runtime.entry import Entry
from ..runtime.model import Model, runner_of
from .forks import prepare_to_run

_Reading = tuple[int, tuple[Shape, ...]]  # a number of samples, and the shapes of one sample's inputs


class SubgraphTensors:
    def __init__(self, model: Model, index: int, preserves_all: bool) -> None:
        self._model, self._index, self._preserves_all = model, index, preserves_all
        self._subgraph = runner_of(model).file.subgraphs[index]
        self.shapes = [tensor.shape for tensor in self._subgraph.tensors]
        self._buffers: dict[int, np.ndarray] = {}
        self._allocated: tuple[Batch, Entry] | None = None

    def described(self, index: int) -> Tensor:
        if not 0 <= index < len(self.shapes):
            raise ValueError(f"there is no tensor {index}; the indices are 0 to {len(self.shapes) - 1}")
        return self._subgraph.tensors[index]

    def resize(self, index: int, size: Sequence[int], strict: bool) -> None:
        """As in LiteRT, any tensor but a constant takes a size. Allocation keeps only those of the inputs."""
        shape = tuple(map(int, size))
        if not 0 <= index < len(self.shapes):
            raise RuntimeError(f"there is no tensor {index}; the indices are 0 to {len(self.shapes) - 1}")
        tensor = self._subgraph.tensors[index]
        if min(shape, default=0) < 0:
            raise ValueError(f"sizes must be 0 or more, got {list(shape)}")
        if tensor.data is not None and index not in self._subgraph.inputs and shape != tensor.shape:
            raise RuntimeError(f"tensor {index} ({tensor.name!r}) is a constant, so it cannot be resized")
        changed = {axis for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=False)) if old != new}
        if strict and (len(shape) != len(tensor.shape) or changed - tensor.dynamic_axes):
            raise RuntimeError(
                f"with strict=True only the axes {sorted(tensor.dynamic_axes)} of {tensor.name!r} change"
            )
        if shape != self.shapes[index]:
            self.shapes[index], self._allocated = shape, None

    def allocate(self) -> None:
        """As in LiteRT, it does nothing unless a size has changed, and then it resets the variable tensors."""
        if self._allocated:
            return
        samples, entry = self._lowered()
        self.reset_variables()
        inputs, values = self._subgraph.inputs, entry.lowered.tensors
        for index, value in values.items():
            if index not in inputs:
                is_shared = value.constant is not None and index not in self._subgraph.outputs
                self.shapes[index] = _joined(value.shape, 1 if is_shared else samples)
        for index, tensor in enumerate(self._subgraph.tensors):
            if tensor.is_variable:
                self.shapes[index] = _joined(tensor.shape, samples)
        self._buffers = {i: self._buffer(i) for i in (*inputs, *self._subgraph.outputs)}
        shapes = tuple(values[index].shape for index in inputs)
        views = [
            torch.from_numpy(self._buffers[index]).view(1 if self.shapes[index] == shape else samples, *shape)
            for index, shape in zip(inputs, shapes, strict=True)
        ]
        self._allocated = Batch(views, shapes, samples, has_axis=True), entry

    def reset_variables(self) -> None:
        runner_of(self._model).state.reset_variables(self._index)

    def write(self, index: int, value: ArrayLike) -> None:
        tensor, array, (batch, _) = self.described(index), np.asarray(value), self._ready(ValueError)
        if (array.dtype, array.shape) != (tensor.dtype, self.shapes[index]):
            needs, got = f"{tensor.dtype}{list(self.shapes[index])}", f"{array.dtype}{list(array.shape)}"
            raise ValueError(f"tensor {index} ({tensor.name!r}) needs {needs}, but got {got}")
        if tensor.is_variable:
            rows = torch.from_numpy(array.copy()).view(batch.size, *tensor.shape)
            state = runner_of(self._model).state
            state.fit_batch(batch.size)
            state.tensors[self._variable(index)] = rows
        elif index in (*self._subgraph.inputs, *self._subgraph.outputs):
            self._buffers[index][...] = array
        else:
            raise ValueError(f"tensor {index} ({tensor.name!r}) is no input or variable, so it cannot be set")

    def view(self, index: int) -> np.ndarray:
        tensor = self.described(index)
        if tensor.data is not None and index not in self._subgraph.inputs:
            return tensor.data
        (batch, entry), name = self._ready(ValueError), self._variable(index)
        if tensor.is_variable and name in entry.reads:
            held = runner_of(self._model).state.tensors.get(name)
            rows = np.stack([entry.reads[name]] * batch.size) if held is None else held.cpu().numpy()
            return rows.reshape(self.shapes[index])
        if index in self._buffers:
            return self._buffers[index]
        if (value := entry.lowered.tensors.get(index)) and value.constant is not None:
            return value.constant
        needs = "invoke() first" if self._preserves_all else "experimental_preserve_all_tensors=True"
        raise ValueError(f"tensor {index} ({tensor.name!r}) has no value; it needs {needs}")

    def invoke(self) -> None:
        batch, entry = self._ready(RuntimeError)
        prepare_to_run(self._model)
        if not entry.is_plain:
            runner_of(self._model).state.fit_batch(batch.size)
        try:
            results = runner_of(self._model).trace(self._index, batch) if self._preserves_all else {}
            results = {i: y for i, y in results.items() if i not in self._subgraph.inputs and _varies(entry, i)}
            results.update(zip(self._subgraph.outputs, runner_of(self._model).run(self._index, batch), strict=True))
        except (BadValueError, ModelError) as error:
            raise RuntimeError(str(error)) from error
        for index, rows in results.items():
            self.shapes[index] = _joined(rows.shape[1:], batch.size)
            self._buffers[index] = self._buffer(index)
            self._buffers[index][...] = rows.cpu().numpy().reshape(self.shapes[index])

    def _lowered(self) -> tuple[int, Entry]:
        errors = []
        for samples, shapes in self._readings():
            try:
                return samples, runner_of(self._model).entry(self._index, shapes)
            except ModelError as error:
                errors.append(error)
        raise RuntimeError(f"the inputs cannot have these sizes: {errors[0]}")

    def _readings(self) -> list[_Reading]:
        """A grown leading 1 is a batch first, unless it may be a length: a vector's, or one that the file marks."""
        tensors = [self._subgraph.tensors[index] for index in self._subgraph.inputs]
        given = tuple(self.shapes[index] for index in self._subgraph.inputs)
        grown = tuple(
            position
            for position, (tensor, shape) in enumerate(zip(tensors, given, strict=True))
            if len(tensor.shape) == len(shape) and tensor.shape[:1] == (1,) != shape[:1]
        )
        whole, sizes = (1, given), {given[position][0] for position in grown}
        if len(sizes) != 1:
            return [whole]
        rows = sizes.pop()
        one_row = tuple((1, *shape[1:]) if position in grown else shape for position, shape in enumerate(given))
        may_be_length = all(len(given[position]) == 1 for position in grown)
        if any(0 in tensors[position].dynamic_axes for position in grown):
            if not runner_of(self._model).free_axis.is_batch(self._index, one_row, grown, rows):
                return [whole]
            # Inner tensors need not lead with the rows, and LiteRT's resources outlive a change of their number.
            may_be_length |= self._preserves_all or runner_of(self._model).file.changes_state
        return [whole, (rows, one_row)] if may_be_length else [(rows, one_row), whole]

    def _ready(self, error: type[Exception]) -> tuple[Batch, Entry]:
        if self._allocated is None:
            raise error("call allocate_tensors() first, and again after resizing an input")
        return self._allocated

    def _buffer(self, index: int) -> np.ndarray:
        """One that still fits is kept, with its values."""
        old, shape = self._buffers.get(index), self.shapes[index]
        return old if old is not None and old.shape == shape else np.zeros(shape, self._subgraph.tensors[index].dtype)

    def _variable(self, index: int) -> str:
        return f"{self._index}_{index}"


def _varies(entry: Entry, index: int) -> bool:
    return index not in entry.lowered.tensors or entry.lowered.tensors[index].constant is None


def _joined(shape: Shape, samples: int) -> Shape:
    return tuple(shape) if samples == 1 else (samples * shape[0], *shape[1:]) if shape else (samples,)
