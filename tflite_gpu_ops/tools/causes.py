"""Names the common causes of quantization error, each with its remedy."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from ..convert.layers import FloatProduct, Layer
from ..convert.layers.scales import real_range
from ..importer import Tensor
from .tensor_errors import LayerError, TensorErrors
from .twins import FloatNetwork

_PROBABILITIES = "LOGISTIC", "SOFTMAX"
_FIXED_RANGES = *_PROBABILITIES, "TANH", "L2_NORMALIZATION", "LOG_SOFTMAX"
_MOVES = "CONCATENATION", "DEQUANTIZE", "QUANTIZE", "RESHAPE", "SLICE", "SPLIT", "SPLIT_V", "STRIDED_SLICE", "TRANSPOSE"
_FEW_STEPS = 16
_POOR_SQNR = 20  # dB. A sound 8-bit layer has 30 to 45
_MOST_CLIPPED = 0.01
_LEAST_EFFECT = 0.01  # as a share of the largest
_REPAIR = "Run repair with the float twin"
_RECALIBRATE = "Quantize again, and calibrate on samples like these, prepared in the same way."


@dataclass(frozen=True)
class Finding:
    operator: int | None  # None for an input
    name: str
    cause: str
    remedy: str


def findings(
    network: FloatNetwork, layers: Mapping[Layer, LayerError], errors: Mapping[int, TensorErrors]
) -> list[Finding]:
    """Joins and inputs come first: a squared error hides what they do to small values, or blames the next layer."""
    writers = {index: layer for layer in layers for index in layer.outputs}
    found = [each for layer in layers for each in _joined_scales(layer, writers, errors)]
    joins = {each.operator for each in found}
    parts = {index for layer in layers if layer.position in joins for index in (*layer.inputs, *layer.outputs)}
    for index in network.inputs:
        if words := _range_fault(network.tensors[index], errors[index]):
            remedy = "Check that the data is normalized as in training. If it is, the calibration data was not."
            found.append(Finding(None, network.tensors[index].name, words[0], remedy))
    largest = max(each.effect for each in layers.values())
    for layer, each in sorted(layers.items(), key=lambda pair: -pair[1].effect):
        if each.effect > _LEAST_EFFECT * largest:
            own = errors[layer.outputs[0]]
            words = _weights_fault(layer, network, own)
            if not words and layer.outputs[0] not in parts:
                words = _result_fault(layer, own)
            found += [Finding(layer.position, each.name, *words)] if words else []
    return found


def _step(tensor: Tensor) -> float:
    """0 for a tensor that has not one scale."""
    low, high = real_range(tensor)
    return tensor.quantization.scales.item() if tensor.quantization and high - low < math.inf else 0.0


def _joined_scales(layer: Layer, writers: Mapping[int, Layer], errors: Mapping[int, TensorErrors]) -> Iterator[Finding]:
    if layer.operator.name not in ("CONCATENATION", "PACK") or not (step := _step(layer.result)):
        return
    scores = {index for index in layer.inputs if _holds_scores(index, writers)}
    ranges = {index: (0.0, 1.0) if index in scores else errors[index].range for index in layer.inputs}
    spans = {index: max(high, 0) - min(low, 0) for index, (low, high) in ranges.items()}
    starved = [index for index, span in spans.items() if 0 < span < _FEW_STEPS * step]
    if not starved:
        return
    narrow = min(starved, key=lambda index: (index not in scores, spans[index]))
    low, high = real_range(layer.result)
    if narrow not in scores and max(spans.values()) < 8 * spans[narrow]:
        return
    part = f"{layer.tensors[narrow].name!r}"
    left = f"{spans[narrow] / step:.1f} of its steps of {step:.3g}"
    if narrow in scores or (ranges[narrow][0] >= 0 and ranges[narrow][1] <= 1 and high > _FEW_STEPS):
        cause = (
            f"It concatenates scores with far larger values, such as a detector's boxes, under one scale that spans "
            f"{low:.4g} to {high:.4g}. That leaves the scores in {part} only {left}."
        )
        remedy = (
            "Export boxes and scores as separate outputs, or divide the boxes by the picture's size before they are "
            "joined. Then quantize again: repair keeps the scales."
        )
    else:
        cause = f"It concatenates tensors of very different ranges under one scale, which leaves {part} only {left}."
        remedy = "Bring the parts to like ranges before they are joined, or keep them separate. Then quantize again."
    yield Finding(layer.position, layer.result.name, cause, remedy)


def _holds_scores(index: int, writers: Mapping[int, Layer]) -> bool:
    waiting, seen = [index], set()
    while waiting:
        layer = writers.get(waiting.pop())
        if layer is None or layer.operator.name not in (*_PROBABILITIES, *_MOVES):
            return False
        if layer.operator.name in _MOVES and layer not in seen:
            seen.add(layer)
            waiting += layer.inputs
    return True


def _weights_fault(layer: Layer, network: FloatNetwork, errors: TensorErrors) -> tuple[str, str] | None:
    own = network.own[layer]
    if not isinstance(own, FloatProduct):
        return None
    sqnr, parameters = (
        TensorErrors.joined([errors]).isolated_sqnr,
        layer.tensors[own.product.operands.weights].quantization,
    )
    ours = own.product.as_matrix(own.weights)
    theirs = own.product.as_matrix(network.restored[layer].weights) if layer in network.restored else ours
    if parameters is not None and parameters.scales.size in (1, len(ours)):
        steps = torch.tensor(parameters.scales, device=ours.device)[:, None]
        # Nearest rounding is off by at most half a step, and careful rounding by about one.
        excess = ((ours - theirs).abs() - 2 * steps).clamp(min=0)
        if excess.norm() > 0.01 * theirs.norm():
            share = (ours - theirs).norm() / theirs.norm()
            cause = f"Its weights differ from the twin's by {share:.0%}, which is more than rounding explains."
            return cause, f"{_REPAIR}, or convert the twin again if the file is of an older checkpoint."
        levels = theirs.abs().amax(1) / steps[:, 0]
        if len(steps) == 1 and sqnr < _POOR_SQNR and (few := (levels < _FEW_STEPS / 2).float().mean()) > 0.1:
            cause = f"All channels of its weights share one scale, which leaves {few:.0%} of them only a few steps."
            return cause, f"Quantize again with a scale for each channel. {_REPAIR} to win back a part."
    if sqnr < _POOR_SQNR and errors.shift > 0.5 and TensorErrors.joined([errors]).saturation < _MOST_CLIPPED:
        cause = f"{errors.shift:.0%} of its error is a constant shift of each channel, as from a wrong bias."
        return cause, f"{_REPAIR}: it corrects the biases."
    return None


def _result_fault(layer: Layer, errors: TensorErrors) -> tuple[str, str] | None:
    """A layer that keeps its input's range only hands a fault on."""
    is_inherited = any(real_range(layer.tensors[index]) == real_range(layer.result) for index in layer.inputs)
    if layer.operator.name in _FIXED_RANGES or (
        is_inherited and layer.operator.name in (*_MOVES, "MAX_POOL_2D", "PAD")
    ):
        return None
    return _range_fault(layer.result, errors)


def _range_fault(tensor: Tensor, errors: TensorErrors) -> tuple[str, str] | None:
    if not (step := _step(tensor)):
        return None
    totals, (low, high), (least, most) = TensorErrors.joined([errors]), real_range(tensor), errors.range
    ranges = f"{low:.3g} to {high:.3g}, and the float values run from {least:.3g} to {most:.3g}"
    is_poor = totals.isolated_sqnr < _POOR_SQNR
    if totals.saturation > _MOST_CLIPPED or (is_poor and totals.clipping > totals.isolated / 2):
        return f"It saturates: {totals.saturation:.2%} of its values are clipped. Its range is {ranges}.", _RECALIBRATE
    if not is_poor or totals.values * step**2 / 12 < totals.isolated / 4:  # its own rounding is not the cause
        return None
    if most - least < (high - low) / 4:
        return f"Its range is too wide, so it uses {(most - least) / step:.0f} steps. It is {ranges}.", _RECALIBRATE
    typical = math.sqrt(totals.signal / totals.values) / step
    cause = f"A few outliers set its range, which leaves a typical value {typical:.1f} steps."
    return cause, "Give this layer 16-bit activations or leave it in float, or calibrate by percentiles."
