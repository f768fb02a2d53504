"""A .tflite file as a torch module."""

import contextlib
import functools
import json
import operator
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from ..errors import ModelError, ModelNotFoundError
from ..limits import Limits
from ..operations import Shape
from ..placement import checked_choice, default_device, parse_device, place, warn_once
from ..selectors import GpuInfo, Hints
from .batching import Batch
from .call import run
from .engine import Engine
from .entry import GraphKey
from .loaded import LoadedFile, Options
from .program import Step
from .state import State
from .tensor_info import TensorInfo

FORMAT_VERSION = 1
_STORED_KEYS = "format_version", "content", "options"
_MACHINE_OPTIONS = "backend", "gpu_info", "hints", "opencl_device"
_STATE_PREFIX = "state_"
_engine_lock = threading.Lock()

Source = str | os.PathLike | bytes | bytearray | memoryview
Result = torch.Tensor | tuple[torch.Tensor, ...]


class Model(torch.nn.Module):
    """Runs the file's first subgraph. A batch of N is N independent runs. `load` describes the arguments."""

    def __init__(
        self,
        source: Source,
        device: torch.device | str | int | None = None,
        backend: str = "auto",
        arithmetic: str = "reference",
        precision: str = "float32",
        gpu_info: GpuInfo | None = None,
        opencl_device: Any = None,
        limits: Limits | None = None,
        hints: Hints | None = None,
    ) -> None:
        super().__init__()
        backend, label = checked_choice(backend, gpu_info, hints, opencl_device)
        options = Options(backend, arithmetic, precision, limits or Limits(), gpu_info, hints, label)
        self._loaded = _load_file(source, options)
        self._device = None if device is None else parse_device(device)
        self._started: Engine | None = None
        self._state = State()
        self._engine()

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._loaded.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._loaded.outputs

    @property
    def signatures(self) -> dict[str, Callable[..., Result]]:
        return {name: functools.partial(self._call_signature, name) for name in self._loaded.file.signatures}

    @property
    def device(self) -> torch.device:
        """Where the model computes. Inputs may be anywhere."""
        return self._engine().placement.device

    def forward(self, /, *inputs: torch.Tensor, **named: torch.Tensor) -> Result:
        return self._call_signature(None, *inputs, **named)

    def trace(self, /, *inputs: torch.Tensor, **named: torch.Tensor) -> dict[int, torch.Tensor]:
        """The inputs and every operator's result, unfused, by index in the file. The state stays as it is."""
        batch = self._loaded.checkers[None](inputs, named)
        return {index: batch.present(result) for index, result in self._traced(0, batch).items()}

    def steps(self, batch_size: int = 1) -> list[Step]:
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        key = self._loaded.declared_key()
        steps, remaining = self._engine().steps(key, batch_size), self._loaded.entry(key).lowered.remaining
        if remaining:
            why = f"{remaining[0].name} depends on the data or is too long to unroll, so from there on each sample "
            why += "runs alone on the CPU, outside the captured graph"
            steps.append(Step(tuple(operator.name for operator in remaining), "reference", "per_sample", why))
        return steps

    def explain(self, batch_size: int = 1) -> str:
        rows = [("+".join(s.operators), f"{s.backend}.{s.kernel}", s.why) for s in self.steps(batch_size)]
        first, second = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
        lines = [f"{number:3}  {a:{first}}  {b:{second}}  {why}" for number, (a, b, why) in enumerate(rows)]
        return "\n".join([f"{len(rows)} steps on {self._engine().placement.where} for a batch of {batch_size}", *lines])

    def reset_state(self) -> None:
        """Forget each sample's state. The next call starts afresh, with any batch size."""
        with self._engine().turn() if self._started else contextlib.nullcontext():
            self._state = State()

    def extra_repr(self) -> str:
        options = self._loaded.options
        inputs, outputs = (
            ", ".join(f"{str(info.dtype).removeprefix('torch.')}{list(info.shape)}" for info in side)
            for side in (self.inputs, self.outputs)
        )
        return f"{inputs} -> {outputs}, backend={options.backend!r}, arithmetic={options.arithmetic!r}"

    def _call_signature(self, name: str | None, /, *inputs: torch.Tensor, **named: torch.Tensor) -> Result:
        # torch 2.11 takes `is_exporting()` for true under torch.compile too.
        if torch.compiler._is_exporting_flag or torch.jit.is_tracing():
            raise RuntimeError("a Model cannot be exported or traced; to_torch is the way to plain torch operators")
        # Importing torch's compiler takes seconds, so it is only kept out once something else has loaded it.
        # It must not trace the look at `sys.modules`, which grows while it walks it.
        has_compiler = torch.compiler.is_dynamo_compiling() or "torch._dynamo" in sys.modules
        return (_call_uncompiled if has_compiler else Model._call)(self, name, inputs, named)

    def _call(self, name: str | None, inputs: Sequence[Any], named: Mapping[str, Any]) -> Result:
        batch = self._loaded.checkers[name](inputs, named)
        results = self._run(self._loaded.subgraph_index(name), batch)
        if batch.size != 1 and not batch.has_axis and any(result.shape[1:2] != (1,) for result in results):
            raise ValueError("at these sizes an output does not lead with 1; for a batch, put one more axis in front")
        return batch.present(results[0]) if len(results) == 1 else tuple(map(batch.present, results))

    def _run(self, subgraph: int, batch: Batch, traces: bool = False) -> list[torch.Tensor]:
        key = self._key(subgraph, batch.shapes, traces)
        entry = self._loaded.entry(key)
        results = run(entry, key, self._engine(), self._state, batch)
        if entry.lowered.context.approximated:
            self._loaded.warn_of_approximations(entry)
        return results

    def _traced(self, subgraph: int, batch: Batch) -> dict[int, torch.Tensor]:
        indices = self._loaded.entry(self._key(subgraph, batch.shapes, traces=True)).wanted
        return dict(zip(indices, self._run(subgraph, batch, traces=True), strict=True))

    def _key(self, subgraph: int, shapes: tuple[Shape, ...], traces: bool = False) -> GraphKey:
        return GraphKey(subgraph, shapes, traces, self._state.shapes(self._loaded.initial_state))

    def _engine(self) -> Engine:
        """Made on demand, so that a model can be moved or unpickled where its back end is missing."""
        with _engine_lock:
            if self._started is None:
                options = self._loaded.options
                placement = place(options.backend, self._device, options.gpu_info, options.hints, options.opencl_device)
                if placement.advice:
                    warn_once(placement.advice)
                make_graph = functools.partial(self._loaded.graph, fuses_fc_fc_add=placement.rules.fuses_fc_fc_add)
                self._started = Engine(placement, make_graph, options.limits)
            return self._started

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """torch moves and casts modules through this. A probe shows whether `fn` moves, and where to."""
        current = self._started.placement.device if self._started else self._device
        current = current or default_device(self._loaded.options.backend)
        moved = fn(torch.empty(0, device=current)).device
        if moved != current:
            self._device, self._started = moved, None
            self._state.move(lambda x: x.to(moved))
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: value
            for name, value in super().__getstate__().items()
            if name not in ("_loaded", "_started", "_state")
        }
        state["_variables"] = {name: x.clone() for name, x in self._state.tensors.items()}
        # A tensor stands for the device, so that torch.load's map_location applies.
        state["_device"] = None if self._device is None else torch.empty(1, device=self._device)
        stored = FORMAT_VERSION, self._loaded.content, self._loaded.options.stored()
        return state | dict(zip(_STORED_KEYS, stored, strict=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        _check_version(state["format_version"])
        super().__setstate__(
            {name: value for name, value in state.items() if name not in (*_STORED_KEYS, "_variables")}
        )
        self._state = State(state.get("_variables"))
        self._state.move(torch.clone)
        self._loaded, self._started = LoadedFile(state["content"], Options.restore(state["options"])), None
        self._device = None if state["_device"] is None else state["_device"].device

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Only tensors, so that weights_only loading and safetensors take it."""
        options = json.dumps(self._loaded.options.stored()).encode()
        destination[prefix + "format_version"] = torch.tensor(FORMAT_VERSION, device="cpu")
        for key, content in ("content", self._loaded.content), ("options", options):
            destination[prefix + key] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        destination.update({prefix + _STATE_PREFIX + name: x.clone() for name, x in self._state.tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """The file and what decides its results are taken over. What describes the machine stays this model's."""
        keys = [prefix + key for key in _STORED_KEYS]
        if keys[0] in state_dict:
            _check_version(int(state_dict[keys[0]]))
        variables = {key: x for key, x in state_dict.items() if key.startswith(prefix + _STATE_PREFIX)}
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in (*keys, *variables)]
        missing_keys += [key for key in keys if key not in state_dict]
        if all(key in state_dict for key in keys):
            content, text = (state_dict[key].cpu().numpy().tobytes() for key in keys[1:])
            stored, own = Options.restore(json.loads(text)), self._loaded.options
            options = replace(stored, **{name: getattr(own, name) for name in _MACHINE_OPTIONS})
            if (content, options) != (self._loaded.content, self._loaded.options):
                self._loaded, self._started = LoadedFile(content, options), None
            self._state = State({key.removeprefix(prefix + _STATE_PREFIX): x for key, x in variables.items()})
            self._state.move(torch.clone)


_call_uncompiled = torch._disable_dynamo(Model._call)


def load(
    source: Source,
    device: torch.device | str | int | None = None,
    backend: str = "auto",
    arithmetic: str = "reference",
    precision: str = "float32",
    gpu_info: GpuInfo | None = None,
    opencl_device: Any = None,
    limits: Limits | None = None,
    hints: Hints | None = None,
) -> Model:
    """Open a .tflite file, given as a path or as bytes.

    `backend` is "cuda", "triton", "opencl", "reference" (plain torch), or "auto" for the fastest one installed.
    `device=None` follows the back end. `arithmetic` names the runtime whose bits integer operators give. `gpu_info`
    and `hints` steer the choice of kernels. `opencl_device` is a pyopencl device, its label, or part of its name.
    """
    return Model(source, device, backend, arithmetic, precision, gpu_info, opencl_device, limits, hints)


def _load_file(source: Source, options: Options) -> LoadedFile:
    if isinstance(source, bytes | bytearray | memoryview):
        return LoadedFile(bytes(source), options)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"the source must be a path or bytes, got {type(source).__name__}")
    try:
        return LoadedFile(Path(source).read_bytes(), options)
    except FileNotFoundError:
        raise ModelNotFoundError(f"{source}: no such file") from None
    except OSError as error:
        raise ModelError(f"{source}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"{source}: {error}") from error.__cause__


def _check_version(version: int) -> None:
    if version != FORMAT_VERSION:
        raise ModelError(f"this model was stored in format {version}; upgrade tflite-gpu-ops to open it")
