"""Resizes pictures of mixed sizes together, on any device. The launches do not grow with their number."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .bilinear import LIBRARIES, Pass, Taps, starts_vertically, taps_of
from .geometry import LETTERBOX_GREY, Framing, Span

_GROUP_VALUES = 1 << 26  # in the pictures that are resized at once; each takes about ten bytes
_ALIGNMENT = 16  # on a GPU, torch copies lines of such lengths as vectors


class View(NamedTuple):
    """Where a picture lies in a flat tensor. A turned or mirrored one has other strides."""

    start: int
    y_stride: int
    x_stride: int
    channel_stride: int


class Source(NamedTuple):
    view: View
    frame: Framing


class _Axis(NamedTuple):
    """One axis of one picture."""

    span: Span
    stride: int
    taps: Taps


class _Job(NamedTuple):
    number: int
    view: View
    first: _Axis  # in the order of the passes
    second: _Axis
    starts_vertically: bool
    extent: tuple[int, int]  # the most lines that each axis has on the way

    @property
    def kind(self) -> tuple[bool, int, int]:
        return self.starts_vertically, self.first.span.input, self.second.span.input


def resized(
    pixels: torch.Tensor, sources: Mapping[int, Source], channels: int, library: str
) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Groups of the sources' keys, with their pictures as [picture, y, x, channel]. TensorFlow's are float32."""
    jobs = [_job(number, source, library) for number, source in sources.items()]
    for group in _groups(jobs, channels):
        result = _gathered(pixels, group, channels)
        result = _resized_axis(result, [job.first for job in group], LIBRARIES[library].first_pass).transpose(1, 2)
        result = _resized_axis(result, [job.second for job in group], LIBRARIES[library].second_pass)
        _fill_bars(result, [job.second.span for job in group])
        _fill_bars(result.transpose(1, 2), [job.first.span for job in group])
        yield [job.number for job in group], result.transpose(1, 2) if group[0].starts_vertically else result


def _job(number: int, source: Source, library: str) -> _Job:
    view, frame = source
    y = _Axis(frame.rows, view.y_stride, taps_of(frame.rows, library))
    x = _Axis(frame.columns, view.x_stride, taps_of(frame.columns, library))
    height = max(len(y.taps.used), y.span.input)
    width = max(len(x.taps.used), x.span.input)
    if starts_vertically(frame, library):
        return _Job(number, view, y, x, True, (height, width))
    return _Job(number, view, x, y, False, (width, height))


def _groups(jobs: Sequence[_Job], channels: int) -> Iterator[list[_Job]]:
    """Each picture is padded to the largest of its group, so those of like sizes go together."""
    group: list[_Job] = []
    largest = 0, 0
    for job in sorted(jobs, key=lambda job: (job.kind, max(job.extent))):
        first, second = job.extent
        largest = max(largest[0], first), max(largest[1], second)
        values = (len(group) + 1) * largest[0] * largest[1] * channels
        if group and (job.kind != group[0].kind or values > _GROUP_VALUES):
            yield group
            group = []
            largest = first, second
        group.append(job)
    if group:
        yield group


def _gathered(pixels: torch.Tensor, jobs: Sequence[_Job], channels: int) -> torch.Tensor:
    """The pixels that the taps read, as [picture, first axis, second axis, channel]."""
    starts = np.array([job.view.start + job.view.channel_stride * np.arange(channels) for job in jobs], np.int32)
    first = _upload(_offsets([job.first for job in jobs]), pixels.device)
    second = _upload(_offsets([job.second for job in jobs]), pixels.device)
    within_line = second[:, :, None] + _upload(starts, pixels.device)[:, None]
    index = first[:, :, None] + within_line.flatten(1)[:, None]
    return pixels.index_select(0, index.flatten()).view(*first.shape, -1, channels)


def _offsets(axes: Sequence[_Axis]) -> np.ndarray:
    longest = max(len(axis.taps.used) for axis in axes)
    offsets = np.zeros((len(axes), longest + -longest % _ALIGNMENT), np.int32)
    for row, axis in zip(offsets, axes, strict=True):
        row[: len(axis.taps.used)] = axis.taps.used * axis.stride
    return offsets


def _resized_axis(pixels: torch.Tensor, axes: Sequence[_Axis], combine: Pass) -> torch.Tensor:
    """Resizes axis 1, where a tap copies whole runs of memory."""
    count, length = pixels.shape[:2]
    shape = max(len(axis.taps.places) for axis in axes), count, axes[0].span.input
    places = np.zeros(shape, np.int32)
    weights = np.zeros(shape, axes[0].taps.weights.dtype)
    for picture, (span, _, taps) in enumerate(axes):
        filled = np.s_[: len(taps.places), picture, span.padding : span.padding + span.length]
        places[filled] = taps.places + picture * length
        weights[filled] = taps.weights
    lines = pixels.contiguous().view(count * length, -1)
    index = _upload(places, pixels.device).flatten(1)
    factors = _upload(weights, pixels.device).flatten(1)[:, :, None]
    return combine(lambda tap: lines.index_select(0, index[tap]), factors).view(count, -1, *pixels.shape[2:])


def _fill_bars(pixels: torch.Tensor, spans: Sequence[Span]) -> None:
    """Paints the lines of axis 1 that a letterbox adds."""
    if any(span.length < span.input for span in spans):
        lines = np.arange(spans[0].input)
        is_bar = np.array([(lines < span.padding) | (lines >= span.padding + span.length) for span in spans])
        pixels.masked_fill_(_upload(is_bar, pixels.device)[:, :, None, None], LETTERBOX_GREY)


def _upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)
