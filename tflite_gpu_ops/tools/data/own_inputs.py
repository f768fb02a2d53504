"""Inputs that the user makes: batches of tensors, and what `preprocess` gives."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image

from ...runtime.model import Model, runner_of
from ...runtime.tensor_info import TensorInfo
from .folders import is_sound
from .geometry import Geometry, framing
from .layout import image_layout
from .pictures import upright_picture
from .preprocessing import Preprocessing
from .readers import Batch, Call, Reader


class Unprocessed(NamedTuple):
    values: Any
    positions: list[int] | None  # None where the inputs say how many samples there are
    sizes: list[tuple[int, int]] | None  # of the pictures
    failures: dict[int, str]


class OwnReader(Reader):
    """`preprocess` runs in the model's process, so it may keep notes for `postprocess`."""

    def __init__(self, model: Model, preprocessing: Preprocessing, preprocess: Callable[[Any], Any] | None) -> None:
        if preprocessing.normalizes or preprocessing.size:
            raise ValueError("size, pixel_range, mean and std are for files that we read; do that in preprocess")
        if preprocessing.features is not None:
            raise ValueError("features is for .wav files that we read")
        self._model = model
        self._preprocessing = preprocessing
        self._preprocess = preprocess
        self._background = preprocessing.background

    @classmethod
    def of_batches(cls, model: Model, preprocessing: Preprocessing, preprocess: Callable[[Any], Any] | None) -> Self:
        if preprocessing.resizes:
            raise ValueError("batches are not resized; do that in the data set, or in preprocess")
        return cls(model, preprocessing, preprocess)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker only decodes, and a lambda could not be sent to it."""
        return {"_background": self._background}

    def decode(self, paths: Sequence[Any]) -> Unprocessed:
        """Pictures are opened. Sounds stay paths."""
        values, failures = {}, {}
        for position, path in enumerate(paths):
            try:
                stays = isinstance(path, Path) and is_sound(path.name)
                values[position] = path if stays else upright_picture(path, self._background)
            except ValueError as error:
                failures[position] = str(error)
        sizes = [(x.height, x.width) for x in values.values() if isinstance(x, Image.Image)]
        return Unprocessed(list(values.values()), list(values), sizes or None, failures)

    def feed(self, decoded: Unprocessed, device: torch.device) -> Batch:
        if decoded.positions == []:
            return Batch([], decoded.failures)
        inputs = self._preprocess(decoded.values) if self._preprocess else decoded.values
        form = runner_of(self._model).checkers[None](*self._arguments(inputs))
        positions = decoded.positions or list(range(form.size))
        info, shape = self._model.inputs[0], form.shapes[0]
        if decoded.sizes:
            geometries = [tensor_geometry(info, shape, self._preprocessing, size) for size in decoded.sizes]
        else:
            geometries = [tensor_geometry(info, shape, self._preprocessing)] * len(positions)
        tensors = [x.to(device, non_blocking=True).expand(form.size, *x.shape[1:]) for x in form.inputs]
        return Batch([Call(positions, tensors, geometries, form)], decoded.failures)

    def _arguments(self, inputs: Any) -> tuple[list[Any], dict[str, Any]]:
        infos = self._model.inputs
        if isinstance(inputs, Mapping):
            by_keyword = {info.keyword: info for info in infos}
            return [], {name: self._tensor(x, by_keyword.get(name)) for name, x in inputs.items()}
        listed = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(infos) == 1 and _are_samples(listed, infos[0]):
            listed = [torch.stack([torch.as_tensor(x) for x in listed])]
        return [self._tensor(x, infos[n] if n < len(infos) else None) for n, x in enumerate(listed)], {}

    def _tensor(self, x: Any, info: TensorInfo | None) -> Any:
        """What is wrong with an input is left for the model to say."""
        if isinstance(x, np.ndarray):
            x = torch.tensor(x)
        if not isinstance(x, torch.Tensor):
            return x
        return info.quantize(x.detach()) if info and info.scale and self._preprocessing.quantize else x.detach()


def _are_samples(listed: Sequence[Any], info: TensorInfo) -> bool:
    """A loader for detection leaves its pictures unstacked."""
    if not listed or not all(isinstance(x, torch.Tensor | np.ndarray) and x.shape == listed[0].shape for x in listed):
        return False
    return info.fits((1, *listed[0].shape)) or (len(listed) > 1 and info.fits(listed[0].shape))


def tensor_geometry(
    info: TensorInfo, shape: Sequence[int], preprocessing: Preprocessing, picture: tuple[int, int] | None = None
) -> Geometry | None:
    """Of one sample of this shape. Without the size of a picture, the input is the picture."""
    layout = image_layout(info)
    if layout is None:
        return None
    size = shape[layout.height_axis], shape[layout.height_axis + 1]
    return framing(picture or size, size, preprocessing if picture else Preprocessing()).geometry
