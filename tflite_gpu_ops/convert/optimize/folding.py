"""A convolution and the per-channel arithmetic after it, as a record that can run them or fold them into one."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from ...ops.convolution import Settings, settings_for

Tensor = torch.Tensor


@dataclass(frozen=True)
class Source:
    """One of the model's tensors, by its place among those that are passed with each call."""

    index: int


@dataclass(frozen=True)
class Computed:
    """A pure function of sources and constants. A name stands for a method of the first argument."""

    function: Callable[..., Any] | str
    arguments: tuple
    named: tuple[tuple[str, Any], ...] = ()


def evaluate(value: Any, sources: Sequence[Tensor]) -> Any:
    if type(value) is Source:
        return sources[value.index]
    if type(value) is tuple:
        return tuple(evaluate(item, sources) for item in value)
    if type(value) is not Computed:
        return value
    arguments = evaluate(value.arguments, sources)
    named = {name: evaluate(item, sources) for name, item in value.named}
    if isinstance(value.function, str):
        return getattr(arguments[0], value.function)(*arguments[1:], **named)
    return value.function(*arguments, **named)


@dataclass(frozen=True)
class Norm:
    """A batch norm with fixed statistics."""

    tensors: tuple  # the mean, the variance, the weight and the bias
    epsilon: float
    is_layer: bool

    def run(self, y: Tensor, sources: Sequence[Tensor]) -> Tensor:
        if self.is_layer and y.dim() != 4:
            raise ValueError(f"expected 4D input (got {y.dim()}D input)")
        mean, variance, gain, offset = evaluate(self.tensors, sources)
        return functional.batch_norm(y, mean, variance, gain, offset, False, 0.0, self.epsilon)

    def affine(self, sources: Sequence[Tensor]) -> tuple[Any, Any] | None:
        """The scale and the shift of each channel, in float64. None if the tensors do not fit the convolution."""
        mean, variance, gain, offset = tensors = evaluate(self.tensors, sources)
        weight = sources[0]
        if any(x is not None and (x.shape != weight.shape[:1] or x.device != weight.device) for x in tensors):
            return None
        scale = (variance.double() + self.epsilon).rsqrt() * (1 if gain is None else gain)
        return scale, (0 if offset is None else offset) - mean * scale


@dataclass(frozen=True)
class Arithmetic:
    """`y + operand` and the like, which folds if the operand is a number or has one for each channel."""

    name: str  # "add", "sub", "mul" or "div"
    operand: Any
    is_in_place: bool

    def run(self, y: Tensor, sources: Sequence[Tensor]) -> Tensor:
        name = "truediv" if self.name == "div" else self.name
        return getattr(operator, f"i{name}" if self.is_in_place else name)(y, evaluate(self.operand, sources))

    def affine(self, sources: Sequence[Tensor]) -> tuple[Any, Any] | None:
        operand = evaluate(self.operand, sources)
        weight = sources[0]
        if isinstance(operand, Tensor):
            shape = (1,) * (4 - operand.dim()) + tuple(operand.shape)
            is_alike = (operand.dtype, operand.device) == (weight.dtype, weight.device)
            if not (is_alike and shape in ((1, weight.shape[0], 1, 1), (1, 1, 1, 1))):
                return None
            operand = operand.double().flatten()
        elif type(operand) not in (int, float) or not 0 < abs(operand) < float("inf"):
            return None
        if self.name in ("add", "sub"):
            return 1, (operand if self.name == "add" else -operand)
        return (operand if self.name == "mul" else 1 / operand), 0


@dataclass(frozen=True)
class Chain:
    """The weight is the first source."""

    bias: Source | None
    geometry: tuple  # the stride, padding, dilation and groups, as `F.conv2d` takes them
    steps: tuple[Norm | Arithmetic, ...] = ()

    def run(self, x: Tensor, sources: Sequence[Tensor]) -> Tensor:
        """What the model wrote."""
        bias = None if self.bias is None else sources[self.bias.index]
        y = torch.conv2d(x, sources[0], bias, *self.geometry)
        for step in self.steps:
            y = step.run(y, sources)
        return y

    def settings(self, weight: Tensor) -> Settings:
        stride, padding, dilation, groups = self.geometry
        return settings_for(weight, stride, padding, dilation, groups, None, "auto")

    def folded(self, sources: Sequence[Tensor], checks_range: bool = False) -> tuple[Tensor, Tensor | None] | None:
        """A weight, in the original's layout, and a bias that do all the steps. None if one of them does not fold.

        With `checks_range` it is also None if they overflow or underflow their type. That check waits for a GPU.
        """
        weight = sources[0]
        bias = evaluate(self.bias, sources)
        if bias is not None and (bias.shape, bias.dtype) != (weight.shape[:1], weight.dtype):
            return None
        if not self.steps:
            return weight, bias
        scale = weight.new_ones(weight.shape[0], dtype=torch.float64)
        shift = torch.zeros_like(scale) if bias is None else bias.double()
        for step in self.steps:
            if (affine := step.affine(sources)) is None:
                return None
            scale = scale * affine[0]
            shift = shift * affine[0] + affine[1]
        exact = weight * scale.view(-1, 1, 1, 1)
        rounded = torch.empty_like(weight).copy_(exact)
        bias = shift.to(weight.dtype)
        if checks_range and not (_is_near(rounded, exact) and bias.isfinite().all()):
            return None
        return rounded, bias


def _is_near(rounded: Tensor, exact: Tensor) -> bool:
    """As a whole, since trained networks have dead channels, whose tiny filters do not matter."""
    return bool((rounded - exact).abs().max() <= 4 * torch.finfo(rounded.dtype).eps * exact.abs().max())
