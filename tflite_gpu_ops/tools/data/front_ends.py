"""What stands between a clip and a model's input: nothing but a conversion, or a feature model."""

import math
from pathlib import Path

import torch

from ...runtime.model import Model, runner_of
from ...runtime.tensor_info import TensorInfo
from ..models import as_tuple
from .clips import USUAL_RATE

_FULL_SCALE = 2**15
_COARSEST_SCALE = 1 / 8  # of an input that could still hold sound
_MOST_INVALID_FRAMES = 1000  # in a row


class FrontEnd:
    """It turns `frame` samples, at every `step`, into a row of `width` values. This one passes samples on."""

    frame = step = width = 1

    def __init__(self, model: Model) -> None:
        _check_takes_samples(model, "the model", "; if it takes features, --features names the model that makes them")
        self.rate = stated_rate(model)

    def frames_for(self, rows: int) -> int:
        return rows

    def rows(self, model: Model, clips: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """[clips, rows, width] of the model's raw values, and how many rows of each clip are its own."""
        return _raw_samples(model.inputs[0], clips)[:, :, None], lengths


class FeatureModel(FrontEnd):
    """It gets a clip frame by frame, since it may keep state. Its bool outputs say whether a row is valid."""

    def __init__(self, model: Model, source: Path | Model, rate: int | None, step_ms: float | None) -> None:
        self._source = source
        self._loaded: dict[str, Model] = {}
        features = self._beside(model)
        _check_takes_samples(features, "the feature model", "")
        outputs = [info for info in features.outputs if info.dtype != torch.bool]
        if len(outputs) != 1:
            raise ValueError(f"the feature model must have one output of features, not {len(outputs)}")
        if free_axis(features.inputs[0]) is not None:
            raise ValueError("the feature model must take frames of one length")
        (self._output,) = outputs
        self._position = features.outputs.index(self._output)
        self._check_fits(model.inputs[0])
        self.frame = math.prod(features.inputs[0].shape)
        self.width = math.prod(self._output.shape)
        self.rate = rate or stated_rate(features) or stated_rate(model)
        self._first = features
        if step_ms is None:
            self.step = self._usual_step(model)
        else:
            self.step = round(step_ms * (self.rate or USUAL_RATE) / 1000)
            if not 1 <= self.step <= self.frame:
                raise ValueError(f"--frame-step comes to {self.step} samples, but a frame has {self.frame}")

    def frames_for(self, rows: int) -> int:
        features = self._first
        if len(features.outputs) == 1:
            return rows
        features.reset_state()
        silence, frames, last = torch.zeros(1, self.frame), 0, 0
        while rows:
            frames += 1
            if self._row(features, silence) is not None:
                rows -= 1
                last = frames
            elif frames - last > _MOST_INVALID_FRAMES:
                raise ValueError(f"the feature model calls none of {_MOST_INVALID_FRAMES} frames valid")
        return frames

    def rows(self, model: Model, clips: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features, wanted = self._beside(model), model.inputs[0]
        features.reset_state()
        found = [self._row(features, frame) for frame in clips.unfold(1, self.frame, self.step).unbind(1)]
        rows = torch.stack([row for row in found if row is not None], 1)
        if not self._is_raw(wanted):
            rows = wanted.quantize(self._output.dequantize(rows))
        totals = torch.tensor([row is not None for row in found]).cumsum(0)
        return rows.reshape(len(clips), -1, self.width), totals[(lengths - self.frame) // self.step]

    def _row(self, features: Model, frames: torch.Tensor) -> torch.Tensor | None:
        (info,) = features.inputs
        outputs = as_tuple(features(_raw_samples(info, frames).reshape(len(frames), *info.shape)))
        flags = [y.reshape(len(frames), -1) for y in outputs if y.dtype == torch.bool]
        verdicts = set(torch.cat(flags, 1).all(1).tolist()) if flags else {True}
        if len(verdicts) > 1:
            raise ValueError("the feature model's valid frames depend on the sound, so clips cannot be batched")
        return outputs[self._position] if True in verdicts else None

    def _beside(self, model: Model) -> Model:
        """The feature model under the same profile, and on the same device."""
        if isinstance(self._source, Model):
            return self._source
        options = runner_of(model).options
        if options.arithmetic not in self._loaded:
            self._loaded[options.arithmetic] = Model(
                self._source,
                model.device,
                options.backend,
                options.arithmetic,
                opencl_device=options.opencl_device,
                limits=options.limits,
            )
        return self._loaded[options.arithmetic]

    def _is_raw(self, wanted: TensorInfo) -> bool:
        """Integers with no scale are taken to be on the model's."""
        return self._output.dtype == wanted.dtype and not (self._output.scale and wanted.scale)

    def _check_fits(self, wanted: TensorInfo) -> None:
        given = self._output
        width, sizes = math.prod(given.shape), [size for size in wanted.shape if size > 1]
        is_across = len(sizes) > 1 and width % sizes[-1]
        if not width or math.prod(sizes) % width or is_across:
            raise ValueError(f"features of the shape {list(given.shape)} do not stack up to {list(wanted.shape)}")
        if not (self._is_raw(wanted) or all(info.scale or info.dtype.is_floating_point for info in (given, wanted))):
            raise ValueError(f"no scale leads from features of {given.dtype} to an input of {wanted.dtype}")

    def _usual_step(self, model: Model) -> int:
        """No file states it. It follows from the conventions that docs/sound.md lists."""
        rate, rows = self.rate or USUAL_RATE, math.prod(model.inputs[0].shape) // self.width
        names = {operator.name for part in runner_of(self._first).file.subgraphs for operator in part.operators}
        is_fixed = not is_streaming(model) and free_axis(model.inputs[0]) is None
        if "custom operator 'SignalFramer'" in names or (is_fixed and self.frames_for(rows) == 1):
            return self.frame
        steps = (rate * milliseconds // 1000 for milliseconds in range(5, 1000 * self.frame // rate + 1, 5))
        filling = [step for step in steps if step and (rate - self.frame) // step + 1 == rows]
        if len(filling) == 1:
            return filling[0]
        if not is_fixed and self.frame * 1000 == 30 * rate:
            return rate // 50
        raise ValueError("pass --frame-step, the milliseconds from one of the feature model's frames to the next")


def is_streaming(model: Model) -> bool:
    return runner_of(model).file.changes_state and free_axis(model.inputs[0]) is None


def free_axis(info: TensorInfo) -> int | None:
    """The axis of time, if it may have any length. A free first axis is one of batches, unless it is the only one."""
    axes = info.dynamic_axes if math.prod(info.shape[1:]) == 1 else info.dynamic_axes - {0}
    return max(axes, default=None)


def stated_rate(model: Model) -> int | None:
    """By the metadata, or else by what the file's Mfcc is told."""
    metadata = model.metadata
    if metadata and metadata.inputs and metadata.inputs[0].sample_rate:
        return metadata.inputs[0].sample_rate
    for subgraph in runner_of(model).file.subgraphs:
        for operator in subgraph.operators:
            rate = subgraph.tensors[operator.inputs[1]].data if operator.name == "custom operator 'Mfcc'" else None
            if rate is not None:
                return int(rate.item())
    return None


def _check_takes_samples(model: Model, subject: str, advice: str) -> None:
    if len(model.inputs) != 1:
        raise ValueError(f"{subject} has {len(model.inputs)} inputs, and sound goes into one")
    (info,), metadata = model.inputs, model.metadata
    long_axes = {axis for axis, size in enumerate(info.shape) if size > 1} | {free_axis(info)} - {None}
    if len(long_axes) > 1 or 0 in info.shape:
        problem = f"has the shape {list(info.shape)}"
    elif metadata and metadata.inputs and metadata.inputs[0].channels > 1:
        problem = f"has {metadata.inputs[0].channels} channels"
    elif info.dtype.is_floating_point or _is_pcm(info):
        return
    elif not isinstance(info.scale, float) or not info.scale:
        problem = f"is {info.dtype} with no scale"
    else:
        limits = torch.iinfo(info.dtype)
        low, high = info.dequantize(torch.tensor([limits.min, limits.max])).tolist()
        if low < 0 < high and info.scale <= _COARSEST_SCALE:
            return
        problem = f"holds values from {low:.3g} to {high:.3g}"
    raise ValueError(f"{subject} does not take one channel of sound, since its input {problem}{advice}")


def _is_pcm(info: TensorInfo) -> bool:
    return info.dtype == torch.int16 and info.scale in (0, 1)


def _raw_samples(info: TensorInfo, clips: torch.Tensor) -> torch.Tensor:
    if _is_pcm(info):
        return (clips * _FULL_SCALE).round().clamp(-_FULL_SCALE, _FULL_SCALE - 1).to(info.dtype)
    return info.quantize(clips)
