"""Checks a call's inputs against the file, and works out how they are batched."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..ir.indexing import Shape
from ..tensors import needs_gradient
from .tensor_info import TensorInfo


@dataclass(frozen=True)
class Batch:
    inputs: list[torch.Tensor]  # each leads with `size` samples, or with one that all share
    shapes: tuple[Shape, ...]  # of one sample
    size: int
    has_axis: bool  # the caller put an axis in front
    in_place: bool = False  # an output that updates an input may be written over it

    @property
    def replaces_leading_one(self) -> bool:
        """The shorthand: N takes the place of a leading 1."""
        return not self.has_axis and self.size != 1

    def present(self, result: torch.Tensor) -> torch.Tensor:
        """From [size, *shape] to the caller's form."""
        if self.has_axis:
            return result
        if self.size == 1:
            return result.squeeze(0)
        return result.squeeze(1) if result.dim() > 1 else result

    def present_all(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if self.replaces_leading_one and any(y.shape[1:2] != (1,) for y in outputs):
            raise ValueError("at these sizes an output does not lead with 1; for a batch, put one more axis in front")
        return [self.present(y) for y in outputs]


# Takes the inputs' shapes with one row, the positions of those that have more along a free first axis, and how many.
IsBatch = Callable[[tuple[Shape, ...], tuple[int, ...], int], bool]


class InputChecker:
    """Sizes may be symbols of torch's compilers, so a batch size is only compared, and never hashed."""

    def __init__(self, tensors: Sequence[TensorInfo], output_shapes: Sequence[Shape], is_batch: IsBatch) -> None:
        self.tensors, self.keywords = tensors, {tensor.keyword: position for position, tensor in enumerate(tensors)}
        has_list = any(len(tensor.shape) == 1 and tensor.dynamic_axes for tensor in tensors)
        shapes = *(tensor.shape for tensor in tensors), *output_shapes
        self.has_shorthand = not has_list and all(shape[:1] == (1,) for shape in shapes)
        self.free = tuple(position for position, tensor in enumerate(tensors) if 0 in tensor.dynamic_axes)
        # One signature's results feed another, beside new inputs in either form.
        self._mixes_forms = not self.free and not has_list and all(shape[:1] == (1,) for shape in output_shapes)
        self._is_batch = is_batch
        self._latest: tuple[list[torch.Size], bool] = [], True  # a call's shapes, and whether its rows were samples

    def __call__(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Batch:
        inputs = self._arranged(positional, named)
        has_axis = any(x.dim() == len(tensor.shape) + 1 for x, tensor in zip(inputs, self.tensors, strict=True))
        splits_rows = self.has_shorthand and not has_axis
        if splits_rows and self.free:
            shapes = [x.shape for x in inputs]
            latest = self._latest
            if type(inputs[0]) is not torch.Tensor:  # symbols must not outlive their trace
                latest = shapes, self.rows_are_samples(shapes)
            elif latest[0] != shapes:
                latest = self._latest = shapes, self.rows_are_samples(shapes)
            splits_rows = latest[1]
        sizes: list[tuple[int, TensorInfo]] = []
        for position, (x, tensor) in enumerate(zip(inputs, self.tensors, strict=True)):
            has_rows = splits_rows or (self._mixes_forms and tensor.shape[:1] == (1,))
            if x.dim() == len(tensor.shape) + 1:
                sizes.append((x.shape[0], tensor))
                batched = x
            elif has_rows and x.dim() and x.shape[0] != 1:
                sizes.append((x.shape[0], tensor))
                batched = x.unsqueeze(1)
            else:
                batched = x.unsqueeze(0)
            if batched.shape[1:] != tensor.shape and not tensor.fits(batched.shape[1:]):
                raise ValueError(self._shape_message(position, x.shape, has_rows))
            if needs_gradient(x):
                raise RuntimeError(
                    f"a Model has no gradient, but input {self._label(position)} asks for one; call it under "
                    "torch.no_grad() or detach the input. to_torch gives a module with gradients"
                )
            inputs[position] = batched.detach() if batched.requires_grad else batched
        if others := [pair for pair in sizes[1:] if pair[0] != sizes[0][0]]:
            counts = " and ".join(f"{size} in {tensor.name!r}" for size, tensor in (sizes[0], others[0]))
            raise ValueError(f"the inputs need one batch size, but have {counts}; a shared input has no batch axis")
        return Batch(inputs, tuple(tuple(x.shape[1:]) for x in inputs), sizes[0][0] if sizes else 1, has_axis)

    def rows_are_samples(self, shapes: Sequence[Shape]) -> bool:
        """Whether N in place of a leading 1 is a batch. On a free axis, the graph must keep the rows apart."""
        grown = tuple([position for position, shape in enumerate(shapes) if shape and shape[0] != 1])
        rows = [shapes[position][0] for position in grown if position in self.free]
        if not rows:
            return True
        one_row = tuple([(1, *map(int, shape[1:])) for shape in shapes])
        for shape, tensor in zip(one_row, self.tensors, strict=True):
            if shape != tensor.shape and not tensor.fits(shape):
                return True  # they are of another form, or about to be refused
        return all(count == rows[0] for count in rows[1:]) and self._is_batch(one_row, grown, rows[0])

    def _arranged(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[torch.Tensor]:
        if len(positional) > len(self.tensors):
            names = ", ".join(map(self._label, range(len(self.tensors))))
            raise TypeError(f"the model takes {len(self.tensors)} input(s) ({names}), but got {len(positional)}")
        given = dict(enumerate(positional))
        for name, x in named.items():
            if name not in self.keywords:
                raise TypeError(f"the model has no input {name!r}; it takes {', '.join(map(repr, self.keywords))}")
            if self.keywords[name] in given:
                raise TypeError(f"input {name!r} was given twice")
            given[self.keywords[name]] = x
        for position, tensor in enumerate(self.tensors):
            x = given.get(position)
            if isinstance(x, torch.Tensor) and x.dtype == tensor.dtype:
                continue
            if not (isinstance(x, torch.Tensor) and (x.dtype, tensor.dtype) == (torch.int64, torch.int32)):
                raise TypeError(self._type_message(position, x))
            given[position] = self._narrowed(position, x)
        return [given[position] for position in range(len(self.tensors))]

    def _narrowed(self, position: int, x: torch.Tensor) -> torch.Tensor:
        """torch's tokens and indices are int64, and a file's int32."""
        narrow = x.to(torch.int32)
        fits = (narrow == x).all()
        message = f"input {self._label(position)} needs values that fit int32"
        if type(x) is not torch.Tensor or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            torch._assert_async(fits, message)  # a trace or a capture cannot wait for the answer
        elif not fits:
            raise ValueError(message)
        return narrow

    def _label(self, position: int) -> str:
        name, keyword = self.tensors[position].name, self.tensors[position].keyword
        return repr(name) if keyword == name else f"{keyword!r} (tensor {name!r})"

    def _type_message(self, position: int, x: Any) -> str:
        tensor = self.tensors[position]
        needs = f"input {self._label(position)} needs a {tensor.dtype} tensor of shape {_pattern(tensor)}"
        if not isinstance(x, torch.Tensor):
            return f"{needs}, but {'is missing' if x is None else f'got a {type(x).__module__}.{type(x).__name__}'}"
        is_real = x.is_floating_point() and tensor.scale
        advice = _quantizing_advice(tensor, x, f"model.inputs[{position}].quantize(x)") if is_real else ""
        return f"{needs}, but got {x.dtype}{advice}"

    def _shape_message(self, position: int, shape: Sequence[int], splits_rows: bool) -> str:
        tensor = self.tensors[position]
        message = f"input {self._label(position)} needs the shape {_pattern(tensor)}, but got {list(shape)}"
        if splits_rows:
            return f"{message}; for a batch, pass N in place of the leading 1"
        return f"{message}; for a batch, put one more axis in front: {_pattern(tensor, 'N')}"


def _quantizing_advice(tensor: TensorInfo, x: torch.Tensor, call: str) -> str:
    """Quantizing is advised only for values on the tensor's own scale, since it would flatten any others."""
    stored, scales = torch.iinfo(tensor.dtype), np.array(tensor.scale)
    low = (scales * (stored.min - np.array(tensor.zero_point))).min()
    high = (scales * (stored.max - np.array(tensor.zero_point))).max()
    finite = x.detach()[x.isfinite()]
    least, most = map(float, finite.aminmax()) if finite.numel() else (low, high)
    margin = (high - low) / 2  # calibration leaves outliers outside
    is_too_wide = least < low - margin or most > high + margin
    is_too_narrow = 0 < most - least <= scales.min()
    if not is_too_wide and not is_too_narrow:
        return f"; {call} converts it"
    advice = f"; its values run from {least:g} to {most:g}, but the input stands for {low:.3g} to {high:.3g}, "
    advice += "so first normalize them as in training"
    if is_too_wide and least >= 0 and most <= 255 and stored.bits == 8:
        pixels = "x" if stored.min == 0 else "(x - 128)"
        advice += f". If the model takes raw pixels, pass {pixels}.round().to({tensor.dtype})"
    return advice


def _pattern(tensor: TensorInfo, *leading: str) -> str:
    sizes = ("any" if axis in tensor.dynamic_axes else str(size) for axis, size in enumerate(tensor.shape))
    return f"[{', '.join((*leading, *sizes))}]"
