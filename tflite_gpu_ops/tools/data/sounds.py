"""Gives .wav files to a model: a window of each, the whole of it, or a stream of frames."""

import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ...runtime.model import Model, runner_of
from ..models import as_tuple
from .clips import USUAL_RATE, loudest_part, padded, read_clip
from .front_ends import FeatureModel, FrontEnd, free_axis, is_streaming
from .preprocessing import Preprocessing
from .readers import Batch, Call, Reader

_MOST_SAMPLES = 2**24  # of the streams in one call, with their padding, so that one long clip does not swell the rest
_UNREMARKED_EXCESS = 1.1


class SoundReader(Reader):
    """A call's inputs are its clips, from -1 to 1, and their lengths."""

    def __init__(self, model: Model, preprocessing: Preprocessing) -> None:
        if preprocessing.resizes or preprocessing.normalizes:
            raise ValueError("the options that resize and normalize pictures do not apply to sound")
        if preprocessing.features is not None:
            front = FeatureModel(model, preprocessing.features, preprocessing.sample_rate, preprocessing.frame_step)
            self._front: FrontEnd = front
        elif preprocessing.frame_step is not None:
            raise ValueError("--frame-step is for the frames of --features")
        else:
            self._front = FrontEnd(model)
        self._rate = preprocessing.sample_rate or self._front.rate
        self._limits = runner_of(model).options.limits
        self._free_axis = free_axis(model.inputs[0])
        self._is_streaming = is_streaming(model)
        self._rows = math.prod(model.inputs[0].shape) // self._front.width  # of one input
        self._frames = self._front.frames_for(self._rows)
        self._window = self._front.frame + (self._frames - 1) * self._front.step

    def sample(self, path: Path) -> tuple[np.ndarray, None]:
        clip = padded(read_clip(path, self._rate, self._limits), self._window)
        if self._is_streaming or self._free_axis is not None:
            return clip, None
        if len(clip) < self._window + self._front.step:  # too little is left over for a frame
            return clip[: self._window], None
        if len(clip) > _UNREMARKED_EXCESS * self._window:
            rate = self._rate or USUAL_RATE
            warnings.warn(
                f"the model takes {self._window / rate:.3g} s at {rate} Hz, so a longer clip gives its loudest part",
                stacklevel=1,
            )
        return loudest_part(clip, self._window), None

    def decode(self, paths: Sequence[Path]) -> Batch:
        clips, failures = {}, {}
        for position, path in enumerate(paths):
            try:
                clips[position] = torch.from_numpy(self.sample(path)[0])
            except ValueError as error:
                failures[position] = str(error)
        calls = []
        for positions in self._groups({position: len(clip) for position, clip in clips.items()}):
            group = [clips[position] for position in positions]
            inputs = [pad_sequence(group, batch_first=True), torch.tensor(list(map(len, group)))]
            calls.append(Call(positions, inputs, [None] * len(group)))
        return Batch(calls, failures)

    def run(self, model: Model, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        clips, lengths = inputs
        rows, counts = self._front.rows(model, clips, lengths.cpu())
        shape = [-1 if axis == self._free_axis else size for axis, size in enumerate(model.inputs[0].shape)]
        if not self._is_streaming:
            return super().run(model, [rows.reshape(len(rows), *shape)])
        model.reset_state()
        turns = counts // self._rows
        ends = set(turns.tolist())
        results: Sequence[torch.Tensor] = ()
        for turn in range(1, max(ends) + 1):
            frame = rows[:, (turn - 1) * self._rows : turn * self._rows]
            outputs = as_tuple(model(frame.reshape(len(rows), *shape)))
            if turn in ends:  # a clip's result is that of its own last frame, whatever padding follows
                results = [_where(turns == turn, *pair) for pair in zip(outputs, results or outputs, strict=True)]
        return tuple(results)

    def _groups(self, lengths: dict[int, int]) -> Iterator[list[int]]:
        """Runs of the clips that may share a call. Only streams may differ in length."""
        group: list[int] = []
        longest = 0
        for position, length in lengths.items():
            is_small = max(longest, length) * (len(group) + 1) <= _MOST_SAMPLES
            if group and not (is_small if self._is_streaming else length == longest):
                yield group
                group, longest = [], 0
            group.append(position)
            longest = max(longest, length)
        if group:
            yield group


def _where(is_chosen: torch.Tensor, new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    return torch.where(is_chosen.to(new.device).reshape(-1, *[1] * (new.dim() - 1)), new, old)
