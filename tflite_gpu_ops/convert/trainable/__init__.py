"""A .tflite file as a module that computes its exact integers, and can be trained and saved again."""

import functools
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...backends.placement import default_device, parse_device, place
from ...errors import ModelError
from ...files import check_destination, whole_file
from ...importer import cutting
from ...limits import Limits
from ...runtime.model import Model, Result, Source, runner_of
from ...runtime.tensor_info import TensorInfo
from ..layers import Scale, check_feed_forward
from ..layers.exact import aligned
from ..writer import with_constants
from .network import Network, StraightThrough
from .weights import Quantizer, choose

SUFFIXES = ".tflite", ".lite", ".tfl", ".bin"
_BACKENDS = "auto", "reference", "triton"
_MOST_SHAPES = 8


class Trainable(torch.nn.Module):
    """It takes and gives real values, and batches as a Model does. The arguments are those of `load`.

    `tensors` has a Parameter for the weights and the bias of each convolution and matrix product, under its index
    in the file. Scales and zero points stay as they are. A Model brings its own options, unless others are given.
    """

    def __init__(
        self,
        source: Source | Model,
        arithmetic: str | None = None,
        device: torch.device | str | int | None = None,
        *,
        outputs: cutting.Outputs | None = None,
        signature: str | None = None,
        backend: str = "auto",
        limits: Limits | None = None,
    ) -> None:
        super().__init__()
        if backend not in _BACKENDS:
            raise ValueError(f"backend is {backend!r}; Trainable has {', '.join(map(repr, _BACKENDS))}")
        given = {"arithmetic": arithmetic, "outputs": outputs, "signature": signature, "limits": limits}
        options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        self._path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
        if isinstance(source, Model):
            own = runner_of(source).options
            names = [name for name in given if name != "outputs" or signature in (None, own.signature)]
            options = {name: getattr(own, name) for name in names} | options
            device = source.device if device is None else device
            source = runner_of(source).content
        # The file is no submodule: it must stay out of the state dict, and off the device.
        self._file = _File(Model(source, "cpu", "reference", **options), backend)
        for reason, count in self._file.choice.frozen.items():
            warnings.warn(f"{count} operator(s) have weights {reason}, and are not trained", stacklevel=2)
        device = place(backend, default_device(backend) if device is None else parse_device(device)).device
        with torch.inference_mode(False):
            reals = {str(index): torch.from_numpy(each.real) for index, each in self._file.choice.trained.items()}
            self.tensors = torch.nn.ParameterDict([(key, real.to(device)) for key, real in reals.items()])
            self.register_buffer("_device", torch.zeros(1, device=device), persistent=False)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._file.model.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._file.model.outputs

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_device").device

    def forward(self, /, *inputs: torch.Tensor, **named: torch.Tensor) -> Result:
        results = _run(self._file.on(self.device), self._values(), inputs, named)
        return results[0] if len(results) == 1 else tuple(results)

    def content(self) -> bytes:
        """The whole file, with the weights as they now round."""
        values, runner = self._values(), runner_of(self._file.model)
        for index, x in values.items():
            if not x.isfinite().all() and self._file.choice.trained[index].tensor.dtype.kind != "f":
                name = runner.subgraph.tensors[index].name
                raise ValueError(f"tensor {name!r} has values that are not finite, so training has diverged")
        with torch.no_grad():
            codes, _ = self._file.on(self.device).quantizer(values)
        arrays = {index: x[0].cpu().numpy() for index, x in codes.items()}
        return with_constants(runner.content, runner.main, arrays, runner.options.limits)

    def save(self, path: str | os.PathLike, *, overwrite: bool = False) -> None:
        """Writes `content()`, whole or not at all. It takes `overwrite` to replace the file that this came from."""
        path = Path(path)
        if not overwrite:
            check_not_source(path, self._path or self._file.model)
        check_destination(path, SUFFIXES, ())
        content = self.content()
        with whole_file(path) as file:
            file.write(content)

    def extra_repr(self) -> str:
        return f"arithmetic={runner_of(self._file.model).options.arithmetic!r}"

    def _values(self) -> dict[int, torch.Tensor]:
        return {index: getattr(self.tensors, str(index)) for index in self._file.choice.trained}


class _File:
    """All that follows from the file. A pickle has only the Model."""

    def __init__(self, model: Model, backend: str) -> None:
        runner = runner_of(model)
        check_feed_forward(runner.file, "Trainable")
        if not model.inputs:
            raise ModelError("Trainable needs a model with an input")
        self.model, self.backend, self.choice = model, backend, choose(runner.subgraph)
        self._placed: dict[torch.device, _Placed] = {}

    def __reduce__(self) -> tuple:
        return _File, (self.model, self.backend)

    def on(self, device: torch.device) -> "_Placed":
        if (placed := self._placed.get(device)) is None:
            with torch.inference_mode(False):
                placed = self._placed[device] = _Placed(self, device)
        return placed


class _Placed:
    def __init__(self, file: _File, device: torch.device) -> None:
        runner = runner_of(file.model)
        self.checker, self.device = runner.checkers[None], device
        self.quantizer = Quantizer(file.choice.trained, device)
        self.scales = [Scale(runner.subgraph.tensors[index], device) for index in runner.subgraph.inputs]
        make = functools.partial(Network, runner, file.choice, place(file.backend, device))
        self.network = functools.lru_cache(_MOST_SHAPES)(torch.inference_mode(False)(make))


def check_not_source(path: Path, source: Source | Model) -> None:
    """A path may go on into a bundle. A Model keeps no path, so its file is told by the content."""
    if isinstance(source, str | os.PathLike):
        files = (Path(source), *Path(source).parents)
        is_source = path.is_file() and any(file.is_file() and path.samefile(file) for file in files)
    else:
        content = runner_of(source).content if isinstance(source, Model) else None
        is_source = content is not None and path.is_file() and path.stat().st_size == len(content)
        is_source = is_source and path.read_bytes() == content
    if is_source:
        raise ValueError(f"{path} is the source; name another file, or pass overwrite=True (--overwrite)")


@torch._disable_dynamo
def _run(
    placed: _Placed, values: Mapping[int, torch.Tensor], inputs: tuple, named: dict[str, Any]
) -> list[torch.Tensor]:
    checker, device = placed.checker, placed.device
    given = dict(enumerate(inputs)) | {checker.keywords[key]: x for key, x in named.items() if key in checker.keywords}

    def stored(position: int | None, x: Any) -> Any:
        """What cannot be an input is left for the checker to refuse."""
        if position is None or position >= len(placed.scales) or not isinstance(x, torch.Tensor):
            return x
        scale = placed.scales[position]
        if scale.is_quantized and not x.is_floating_point():
            name = checker.tensors[position].name
            raise TypeError(
                f"input {name!r} needs real values, but got {x.dtype}; inputs[{position}].dequantize(x) gives them"
            )
        x = x.detach().to(device)
        return scale.quantize(x) if x.is_floating_point() else x

    with torch.cuda.device(device if device.type == "cuda" else -1):
        positional = [stored(position, x) for position, x in enumerate(inputs)]
        batch = checker(positional, {key: stored(checker.keywords.get(key), x) for key, x in named.items()})
        batch = replace(batch, inputs=[x.expand(batch.size, *x.shape[1:]) for x in batch.inputs])
        reals = [
            given[position].to(device).reshape(-1, *x.shape[1:]).expand(x.shape) if given[position].requires_grad else x
            for position, x in enumerate(batch.inputs)
        ]
        with torch.no_grad():
            codes, weights = placed.quantizer(values)
        trained = [index for index, x in values.items() if x.requires_grad and torch.is_grad_enabled()]
        if trained:
            followed = StraightThrough.apply([weights[n] for n in trained], *(values[n] for n in trained))
            weights.update(zip(trained, followed, strict=True))
        results = placed.network(batch.shapes)(list(map(aligned, batch.inputs)), reals, codes, weights)
    return [y.to(given[0].device) for y in batch.present_all(results)]
