"""Resizes pictures of mixed sizes together, on any device. The launches do not grow with their number."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .bilinear import LIBRARIES, Pass, Taps, starts_vertically, taps_of
from .geometry import LETTERBOX_GREY, Framing, Geometry, Span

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


class _Lines(NamedTuple):
    """One pass over a group's pictures."""

    offsets: np.ndarray  # [picture, line], of the lines that the taps read
    places: np.ndarray  # [tap, picture and new line], among the lines of all pictures
    weights: np.ndarray  # [tap, picture and new line, 1]
    is_bar: np.ndarray | None  # [picture, new line, 1, 1], where a letterbox adds any


class Group(NamedTuple):
    """The plan for pictures that are resized at once."""

    numbers: list[int]
    geometries: list[Geometry]
    library: str
    starts_vertically: bool
    starts: np.ndarray  # [picture, channel]
    first: _Lines
    second: _Lines


def planned(sources: Mapping[int, Source], channels: int, library: str) -> list[Group]:
    """All the work that needs no pixels. A group's numbers are keys of the sources."""
    jobs = [_job(number, source, library) for number, source in sources.items()]
    return [
        Group(
            [job.number for job in group],
            [sources[job.number].frame.geometry for job in group],
            library,
            group[0].starts_vertically,
            np.array([job.view.start + job.view.channel_stride * np.arange(channels) for job in group], np.int32),
            _lines([job.first for job in group]),
            _lines([job.second for job in group]),
        )
        for group in _groups(jobs, channels)
    ]


def resized(pixels: torch.Tensor, group: Group) -> torch.Tensor:
    """The pictures as [picture, y, x, channel]. TensorFlow's are float32."""
    library = LIBRARIES[group.library]
    result = _resized_axis(_gathered(pixels, group), group.first, library.first_pass).transpose(1, 2)
    result = _resized_axis(result, group.second, library.second_pass)
    for view, lines in (result, group.second), (result.transpose(1, 2), group.first):
        if lines.is_bar is not None:
            view.masked_fill_(_upload(lines.is_bar, pixels.device), LETTERBOX_GREY)
    return result.transpose(1, 2) if group.starts_vertically else result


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


def _lines(axes: Sequence[_Axis]) -> _Lines:
    length = max(len(axis.taps.used) for axis in axes)
    length += -length % _ALIGNMENT
    shape = max(len(axis.taps.places) for axis in axes), len(axes), axes[0].span.input
    offsets = np.zeros((len(axes), length), np.int32)
    places = np.zeros(shape, np.int32)
    weights = np.zeros(shape, axes[0].taps.weights.dtype)
    is_bar = np.ones(shape[1:], bool)
    for picture, (span, stride, taps) in enumerate(axes):
        offsets[picture, : len(taps.used)] = taps.used * stride
        filled = np.s_[: len(taps.places), picture, span.padding : span.padding + span.length]
        places[filled] = taps.places + picture * length
        weights[filled] = taps.weights
        is_bar[filled[1:]] = False
    bars = is_bar[:, :, None, None] if is_bar.any() else None
    return _Lines(offsets, places.reshape(shape[0], -1), weights.reshape(shape[0], -1, 1), bars)


def _gathered(pixels: torch.Tensor, group: Group) -> torch.Tensor:
    """The pixels that the taps read, as [picture, first axis, second axis, channel]."""
    first, second, starts = (
        _upload(x, pixels.device) for x in (group.first.offsets, group.second.offsets, group.starts)
    )
    within_line = second[:, :, None] + starts[:, None]
    index = first[:, :, None] + within_line.flatten(1)[:, None]
    return pixels.index_select(0, index.flatten()).view(*first.shape, *within_line.shape[1:])


def _resized_axis(pixels: torch.Tensor, plan: _Lines, combine: Pass) -> torch.Tensor:
    """Resizes axis 1, where a tap copies whole runs of memory."""
    count, length = pixels.shape[:2]
    lines = pixels.contiguous().view(count * length, -1)
    index, factors = _upload(plan.places, pixels.device), _upload(plan.weights, pixels.device)
    return combine(lambda tap: lines.index_select(0, index[tap]), factors).view(count, -1, *pixels.shape[2:])


def _upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)
