"""A fused step as the torch operators that its evaluator runs."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ...backends.reference.evaluator import Evaluator, Step
from ...importer.checks import require
from ...ir.expr import Expr, walk_until
from ...ir.graph import Node
from ...ir.indexing import axes_in, load_all
from ...ir.operations import Fused
from ...ir.regions import loads_in, reduced_axes
from ...tensors import torch_dtype
from .writer import Proxy, Writer

LARGEST = float(np.finfo(np.float32).max)


def clamped(x: Proxy, low: float, high: float) -> Proxy:
    """float32's own limits are left out, since they would not survive `half()`."""
    if high < LARGEST:
        return functional.hardtanh(x, float(low), float(high))
    if low <= -LARGEST:
        return x
    return torch.relu(x) if low == 0 else x.clamp(min=low)


def _round_away(x: Proxy) -> Proxy:
    """With no `copysign`, which torch cannot write as ONNX. An infinity's fraction is NaN."""
    whole = torch.trunc(x)
    return whole + torch.trunc((x - whole) * 2).nan_to_num()


# These take Python numbers on either side, or are what torch's compilers know best.
_FUNCTIONS: dict[str, Callable[..., Proxy]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "clip": clamped,
    "gelu": functional.gelu,
    "tanh_gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "round_away": _round_away,
    "fmod": torch.fmod,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
}


def fused(w: Writer, op: Fused, node: Node) -> None:
    require(not op.stages or op.stages.dtype.kind == "f", "integer arithmetic with no scale has no float form")
    ((place, value),) = (x.args for x in op.stores)
    on_images, axes = _runs_on_images(w, op, node), axes_in(op.stores)
    inputs = {}
    for position, x in enumerate(node.inputs):
        tensor = w.images[x] if on_images else w.rows(x) if x.constant is None else w.constant(x.constant)
        inputs[position] = tensor.float() if x.dtype == np.float16 else tensor
    (y,) = _Recorder(w, value, axes, on_images)(inputs)
    y = w.cast(y, node.output) if node.output.dtype == np.float16 else y
    if on_images:
        return w.define_images(node.output, y, node.output.shape)
    if value.free != place.free:
        y = y.expand(-1, *(axis.value.size if axis in place.free else 1 for axis in axes))
    w.define(node.output, y)


def _runs_on_images(w: Writer, op: Fused, node: Node) -> bool:
    """Whether the step only maps tensors that are at hand in NCHW."""
    shape = node.output.shape
    if reduced_axes(op.stores) or not all(x in w.images and x.shape[:1] == shape[:1] for x in node.inputs):
        return False
    whole = {load_all(position, x.dtype, x.shape) for position, x in enumerate(node.inputs)}
    value = op.stores[0].args[1]
    uses_places = any(x.op in ("index", "load") for x in walk_until([value], whole))
    return len(shape) == 4 and set(loads_in([value])) <= whole and not uses_places


class _Recorder(Evaluator):
    """Its numbers are Python's, so that a module's state holds only the file's own constants."""

    is_recorded = True

    def __init__(self, w: Writer, value: Expr, axes: list[Expr], on_images: bool) -> None:
        self._writer, self._on_images = w, on_images
        super().__init__([value], self._number_or_places, axes)

    def view(self, size: int, place: Expr) -> Callable[[Proxy], Proxy]:
        return (lambda x: x) if self._on_images else super().view(size, place)

    def widened(self, node: Expr, loaded: Proxy) -> Proxy:
        return loaded

    def summed(self, terms: Proxy, dimensions: list[int]) -> Proxy:
        return terms.sum(dimensions, True)

    def function(self, node: Expr) -> Callable[..., Proxy]:
        if node.op in _FUNCTIONS:
            return _FUNCTIONS[node.op]
        function = super().function(node)
        return lambda *operands: function(*map(self._tensor, operands, node.args))

    def _planned_load(self, node: Expr) -> tuple[Step, tuple[Expr, ...]]:
        """A gather needs its row as a tensor, even where that is one number."""
        step, needs = super()._planned_load(node)
        return lambda inputs, *rows: step(inputs, *map(self._tensor, rows, needs)), needs

    def _tensor(self, operand: Any, node: Expr) -> Proxy:
        if not isinstance(operand, int | float):
            return operand
        return torch.full((), operand, dtype=torch_dtype(node.dtype), device=self._writer.device)

    def _number_or_places(self, array: np.ndarray) -> Proxy:
        if array.ndim == 0:
            return array.item()
        require(np.array_equal(array.ravel(), np.arange(array.size)), "an integer table has no float form")
        return torch.arange(array.size, dtype=torch_dtype(array.dtype), device=self._writer.device).reshape(array.shape)
