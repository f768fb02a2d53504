"""Which of a file's constants are trained, and how real values become their integers."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...importer import Subgraph, Tensor
from ...importer.file import PACKED_BITS
from ...tensors import torch_dtype, upload
from ..layers.products import operands_of

_ALIGNMENT = 16  # in values, so that each tensor starts where a kernel can load it
_LEAST_STEP = 1e-30  # training leaves dead channels with scales that float32 cannot divide by


@dataclass(frozen=True, eq=False)
class Trained:
    """A stored tensor whose real values are step * (code - zero_point). Floats have a step of 1."""

    tensor: Tensor
    step: np.ndarray  # broadcasts to the tensor
    zero_point: np.ndarray

    @property
    def codes(self) -> np.ndarray:
        return np.asarray(self.tensor.data)

    @property
    def real(self) -> np.ndarray:
        return np.asarray((self.codes - self.zero_point) * self.step.astype(np.float64), np.float32)

    @property
    def bounds(self) -> tuple[float, float]:
        """Signed weights stay symmetric if they are, as TFLite asks. A bias leaves room for its sum."""
        dtype = self.tensor.dtype
        if dtype.kind == "f":
            return -math.inf, math.inf
        if dtype.kind == "u":
            return 0, np.iinfo(dtype).max
        if dtype.itemsize > 2:
            most = max(2**30 if dtype.itemsize == 4 else 2**46, np.abs(self.codes, dtype=np.float64).max().item())
            return -most, min(most, np.iinfo(dtype).max)
        most = 2 ** (PACKED_BITS.get(self.tensor.type, 8 * dtype.itemsize) - 1) - 1
        return -most - bool(self.zero_point.any() or self.codes.min() < -most), most


@dataclass(frozen=True)
class Choice:
    trained: dict[int, Trained]  # by their indices in the subgraph
    sources: dict[int, int]  # for each operand that changes, the stored tensor that it is, or is dequantized from
    frozen: Counter[str]  # the number of operators that are not trained, by the reason

    def operand(self, index: int, codes: Mapping[int, torch.Tensor], reals: Mapping[int, torch.Tensor]) -> torch.Tensor:
        """What an exact layer reads for one of `sources`, from a Quantizer's results."""
        source = self.sources[index]
        return codes[index] if source == index else reals[source].detach()[None]


def choose(subgraph: Subgraph) -> Choice:
    """The weights and biases of products. A tensor that any other operator reads keeps its values."""
    tensors, frozen = subgraph.tensors, Counter[str]()
    origins = {op.outputs[0]: op.inputs[0] for op in subgraph.operators if op.name == "DEQUANTIZE"}
    origins = {index: origin for index, origin in origins.items() if tensors[origin].stored is not None}
    trained: dict[int, Trained] = {}
    sources: dict[int, int] = {}
    kept = set(subgraph.outputs)
    computed = _computed(subgraph)
    for operator in subgraph.operators:
        operands, own = operands_of(operator), dict[int, Trained]()
        if operands and operands.x in computed and computed.isdisjoint(operands[1:]):
            x, weights = tensors[operands.x], tensors[origins.get(operands.weights, operands.weights)]
            if reason := _obstacle(x, weights, operands.weights in origins):
                frozen[reason] += 1
            else:
                own[operands.weights] = _weights(weights)
                bias = tensors[origins.get(operands.bias, operands.bias)]
                if operands.bias >= 0 and bias.stored is not None and not bias.sparsity:
                    is_sum = bias.dtype.kind == "i" and bias.dtype.itemsize > 2
                    own[operands.bias] = _bias(bias, x, weights) if is_sum else _weights(bias)
        for index, each in own.items():
            sources[index] = origins.get(index, index)
            trained.setdefault(sources[index], each)
        if not (operator.outputs and operator.outputs[0] in origins):
            kept.update(index for index in operator.inputs if index not in own)
    kept = {origins.get(index, index) for index in kept}
    sources = {index: source for index, source in sources.items() if source not in kept}
    return Choice({index: each for index, each in trained.items() if index not in kept}, sources, frozen)


def _computed(subgraph: Subgraph) -> set[int]:
    """The tensors that depend on the inputs' values."""
    found = set(subgraph.inputs)
    for operator in subgraph.operators:
        if operator.name not in ("SHAPE", "RANK") and not found.isdisjoint(operator.inputs):
            found.update(operator.outputs)
    return found


def _obstacle(x: Tensor, weights: Tensor, is_dequantized: bool) -> str | None:
    if weights.stored is None:
        return "that the file computes from other constants"
    if weights.sparsity:
        return "that are sparse"
    if weights.blocks:
        return "that have a scale for each block"
    if x.type == "float32" and weights.type == "uint8" and not is_dequantized:
        return "that are uint8 beside a float input"
    if weights.dtype.kind != "f" and not (weights.quantization and (x.quantization or x.dtype.kind == "f")):
        return "that have no scale"
    return None


def _weights(tensor: Tensor) -> Trained:
    if tensor.dtype.kind == "f" or (parameters := tensor.quantization) is None:
        return Trained(tensor, np.ones(()), np.zeros(()))
    scales, zero_points = parameters.broadcastable(len(tensor.shape))
    return Trained(tensor, scales.clip(_LEAST_STEP), zero_points)


def _bias(tensor: Tensor, x: Tensor, weights: Tensor) -> Trained:
    return Trained(tensor, bias_step(x, weights, tensor), np.zeros(()))


def bias_step(x: Tensor, weights: Tensor, bias: Tensor) -> np.ndarray:
    """As in the kernels, a bias has the scale of the products, whatever its own says."""
    assert x.quantization is not None
    assert weights.quantization is not None
    steps = x.quantization.scales[0] * weights.quantization.scales.astype(np.float64)
    return np.resize(steps.clip(_LEAST_STEP), bias.shape)


class Quantizer:
    """Rounds all trained tensors at once, on their device.

    A code is the file's plus the whole steps that the real value has moved. So an untrained one stays, even where
    float32 cannot tell it from its neighbours.
    """

    def __init__(self, trained: Mapping[int, Trained], device: torch.device) -> None:
        alike: defaultdict[tuple, dict[int, Trained]] = defaultdict(dict)
        for index, each in trained.items():
            alike[each.tensor.dtype, each.bounds][index] = each
        self._groups = [_Group(members, device) for members in alike.values()]

    def __call__(self, values: Mapping[int, torch.Tensor]) -> tuple[dict[int, torch.Tensor], dict[int, torch.Tensor]]:
        """The codes, each with a leading 1, and the real values that they stand for."""
        codes: dict[int, torch.Tensor] = {}
        reals: dict[int, torch.Tensor] = {}
        for group in self._groups:
            stored, real = group.rounded([values[index] for index in group.indices])
            for index, (shape, strides, start) in zip(group.indices, group.places, strict=True):
                codes[index] = stored.as_strided((1, *shape), (1, *strides), start)
                reals[index] = real.as_strided(shape, strides, start)
        return codes, reals


class _Group:
    """Tensors of one dtype and range, end to end."""

    def __init__(self, members: Mapping[int, Trained], device: torch.device) -> None:
        self.indices, first = list(members), next(iter(members.values()))
        self._dtype, self._bounds = torch_dtype(first.tensor.dtype), first.bounds
        wide = np.float64 if first.tensor.dtype.kind == "i" and first.tensor.dtype.itemsize > 2 else np.float32
        self._gaps = [torch.zeros(-each.codes.size % _ALIGNMENT, device=device) for each in members.values()]
        self.places, start = [], 0
        for each, gap in zip(members.values(), self._gaps, strict=True):
            shape = each.tensor.shape
            self.places.append((shape, torch.empty(shape, device="meta").stride(), start))
            start += math.prod(shape) + len(gap)

        def joined(field: str, fill: float) -> torch.Tensor:
            arrays = (np.broadcast_to(getattr(each, field), each.tensor.shape).ravel() for each in members.values())
            parts = [np.pad(x.astype(wide), (0, -x.size % _ALIGNMENT), constant_values=fill) for x in arrays]
            return upload(np.concatenate(parts), device)

        if not self._dtype.is_floating_point:
            self._start, self._codes = joined("real", 0), joined("codes", 0)
            self._step, self._zero_point = joined("step", 1), joined("zero_point", 0)

    def rounded(self, values: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        parts = [part for x, gap in zip(values, self._gaps, strict=True) for part in (x.reshape(-1), gap) if len(part)]
        flat = torch.cat(parts)
        if self._dtype.is_floating_point:
            stored = flat.to(self._dtype)
            return stored, stored.float()
        steps = (flat.to(self._start.dtype) - self._start).div_(self._step).nan_to_num_().round_()
        codes = steps.add_(self._codes).clamp_(*self._bounds)
        return codes.to(self._dtype), (codes - self._zero_point).mul_(self._step).float()
