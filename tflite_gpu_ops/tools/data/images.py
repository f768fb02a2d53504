"""From image files to a model's input."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageColor

from ...errors import BackendError
from ...runtime.model import Model
from .buffers import Buffers
from .geometry import LETTERBOX_GREY, Framing, Geometry, framing
from .jpeg import check_decoder, read_baseline
from .layout import MODES, image_layout
from .normalization import Normalization
from .pictures import Picture, opened
from .preprocessing import Preprocessing
from .resizing import Source, planned, resized
from .transfer import JpegShipment, PixelShipment, Shipment, ShippedJpeg, interleaved

_LONGEST_SIDE = 8192  # on the GPU, where each tap is a launch


class ImageBatch(NamedTuple):
    """The keys are positions among the pictures that were asked for."""

    inputs: list[torch.Tensor]  # for each run of pictures that have one size
    geometries: dict[int, Geometry]  # of the pictures in `inputs`, in their order
    failures: dict[int, str]
    shipments: Sequence[Shipment] = ()  # the pictures that `finish` has yet to make into inputs


class _Ready(NamedTuple):
    values: torch.Tensor
    geometry: Geometry


class ImageReader:
    """Reading has two halves: `load`, which may run in a worker, and `finish`, which runs in the model's process.

    For a model on a GPU, `load` only decodes. A picture has the same values whichever half resizes it.
    """

    def __init__(self, model: Model, position: int, preprocessing: Preprocessing) -> None:
        info = model.inputs[position]
        layout = image_layout(info)
        if layout is None:
            raise ValueError(f"input {info.name!r} has the shape {list(info.shape)}, which is no image; pass an array")
        self._layout, self._shape, self._preprocessing = layout, info.shape, preprocessing
        self._normalization = Normalization(model, position, preprocessing)
        ImageColor.getrgb(preprocessing.background)  # an unknown colour is no fault of a picture
        # A converter writes 1 for a free size. None stands for that here.
        height, width = preprocessing.size or (
            None if axis in info.dynamic_axes and info.shape[axis] == 1 else info.shape[axis]
            for axis in (layout.height_axis, layout.height_axis + 1)
        )
        self._size = height, width
        if preprocessing.size and not info.fits(self._sample_shape(*preprocessing.size)):
            raise ValueError(f"--size is for free axes, and input {info.name!r} has the shape {list(info.shape)}")
        self._gpu = gpu_of(model)
        self._buffers = Buffers()
        if preprocessing.decode == "gpu":
            if self._gpu is None:
                raise BackendError(f"--decode gpu needs a model on a CUDA device, and this one is on {model.device}")
            if layout.channels == 4:
                raise ValueError(f"--decode gpu gives grey or RGB pictures, and input {info.name!r} takes RGBA")
            check_decoder(self._gpu)

    def read(self, picture: Picture) -> np.ndarray:
        """The picture turned upright, resized, and in the input's axes and dtype."""
        batch = self.finish(self.load([picture]))
        if batch.failures:
            raise ValueError(batch.failures[0])
        return batch.inputs[0][0].cpu().numpy()

    def load(self, pictures: Sequence[Picture]) -> ImageBatch:
        waiting = dict(enumerate(pictures))
        shipments: list[Shipment] = []
        pixels = None
        resizing = self._layout.channels, self._preprocessing.resize
        if self._gpu and self._preprocessing.decode == "gpu" and (files := list(self._jpegs(pictures))):
            shipments.append(JpegShipment(self._buffers, files, *resizing, self._gpu))
            for file in files:
                del waiting[file.position]
        if self._gpu and waiting and self._resizes_batches():
            pixels = PixelShipment(self._buffers, len(waiting), self._gpu)
        batch = _batch(*self._decoded(waiting, pixels))
        if pixels:
            pixels.seal(*resizing)
            shipments.append(pixels)
        return batch._replace(shipments=shipments)

    def finish(self, batch: ImageBatch) -> ImageBatch:
        """A batch can be finished only once."""
        if not batch.shipments:
            return batch
        samples = (sample for run in batch.inputs for sample in run.to(self._gpu, non_blocking=True))
        ready = dict(zip(batch.geometries, map(_Ready, samples, batch.geometries.values()), strict=True))
        refused: dict[int, Picture] = {}
        for part in (part for shipment in batch.shipments for part in shipment.parts()):
            refused.update(part.refused)
            for group in part.groups:
                values = self._as_inputs(resized(part.pixels, group))
                ready.update(zip(group.numbers, map(_Ready, values, group.geometries), strict=True))
        for position in refused:
            del ready[position]
        retried, failures = self._decoded(refused)
        for position, (values, geometry) in retried.items():
            ready[position] = _Ready(values.to(self._gpu), geometry)
        return _batch(ready, batch.failures | failures)

    def _resizes_batches(self) -> bool:
        """Pictures that keep their own sizes share no launches. Pillow multiplies RGBA by its alpha first."""
        return all(self._size) and self._layout.channels != 4 and self._preprocessing.interpolation == "bilinear"

    def _jpegs(self, pictures: Sequence[Picture]) -> Iterator[ShippedJpeg]:
        for position, picture in enumerate(pictures):
            if not isinstance(picture, Image.Image) and (baseline := read_baseline(picture)):
                jpeg, content = baseline
                frame = framing(jpeg.upright_size, self._size, self._preprocessing)
                if max(jpeg.upright_size) <= _LONGEST_SIDE:
                    yield ShippedJpeg(position, picture, jpeg, frame, content)

    def _decoded(
        self, pictures: Mapping[int, Picture], shipment: PixelShipment | None = None
    ) -> tuple[dict[int, _Ready], dict[int, str]]:
        """Decodes with Pillow. Gives the pictures that the shipment has not taken, and the failures."""
        ready, failures = {}, {}
        for position, picture in pictures.items():
            try:
                with opened(picture, MODES[self._layout.channels], self._preprocessing.background) as image:
                    frame = framing((image.height, image.width), self._size, self._preprocessing)
                    is_ordinary = image.mode != "F" and max(image.size) <= _LONGEST_SIDE
                    if not (shipment and is_ordinary and shipment.add(position, image, frame)):
                        ready[position] = _Ready(self._as_inputs(self._resized(image, frame))[0], frame.geometry)
            except ValueError as error:
                failures[position] = str(error)
        return ready, failures

    def _resized(self, image: Image.Image, frame: Framing) -> torch.Tensor:
        """[1, y, x, channel], on the CPU."""
        library = self._preprocessing.resize
        if library == "pillow":
            pixels = _resized_by_pillow(image, frame, self._preprocessing.interpolation)
        else:
            array = np.atleast_3d(np.array(image))
            sources = {0: Source(interleaved(array.shape), frame)}
            library = "tensorflow" if image.mode == "F" else library  # OpenCV's integers are for bytes
            pixels = resized(torch.from_numpy(array).flatten(), *planned(sources, array.shape[2], library))
        if image.mode != "F":
            return pixels
        grey = pixels.clip(0, 255)  # some interpolations overshoot
        return torch.cat([grey, grey, grey, torch.full_like(grey, 255)][: self._layout.channels], 3)

    def _as_inputs(self, pixels: torch.Tensor) -> torch.Tensor:
        """From [picture, y, x, channel] to [picture, *the input's shape]."""
        count, height, width, _ = pixels.shape
        values = self._normalization(pixels.permute(0, 3, 1, 2) if self._layout.channels_first else pixels)
        return values.contiguous().view(count, *self._sample_shape(height, width))

    def _sample_shape(self, height: int, width: int) -> tuple[int, ...]:
        axis = self._layout.height_axis
        return *self._shape[:axis], height, width, *self._shape[axis + 2 :]


def gpu_of(model: Model) -> torch.device | None:
    """Where batches of pictures are resized, if not in the workers."""
    return model.device if model.device.type == "cuda" else None


def _batch(ready: Mapping[int, _Ready], failures: dict[int, str]) -> ImageBatch:
    order = sorted(ready)
    runs = itertools.groupby((ready[position].values for position in order), torch.Tensor.size)
    inputs = [torch.stack(list(run)) for _, run in runs]
    return ImageBatch(inputs, {position: ready[position].geometry for position in order}, failures)


def _resized_by_pillow(image: Image.Image, frame: Framing, interpolation: str) -> torch.Tensor:
    size = frame.columns.length, frame.rows.length
    pixels = np.atleast_3d(np.array(image.resize(size, Image.Resampling[interpolation.upper()], frame.box)))
    bars = [(span.padding, span.input - span.length - span.padding) for span in frame]
    if any(map(any, bars)):
        pixels = np.pad(pixels, [*bars, (0, 0)], constant_values=LETTERBOX_GREY)
    return torch.from_numpy(pixels)[None]
