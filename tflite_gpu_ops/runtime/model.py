"""A .tflite file as a torch module."""

import json
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from ..backends.placement import checked_choice, parse_device
from ..errors import ModelError, ModelNotFoundError
from ..importer import cutting, read_content, unbundled
from ..importer.metadata import Metadata
from ..limits import Limits
from ..selectors import GpuInfo, Hints
from .operator import traced_call
from .options import Options
from .program import Step
from .runner import Runner
from .signature import Signature
from .state import State
from .tensor_info import TensorInfo

FORMAT_VERSION = 2  # the options of format 1 lack `signature` and `outputs`
_STORED_KEYS = "format_version", "content", "options"
_RECEIVERS_OPTIONS = "backend", "gpu_info", "hints", "opencl_device", "limits"
_STATE_PREFIX = "state_"

Source = str | os.PathLike | bytes | bytearray | memoryview
Result = torch.Tensor | tuple[torch.Tensor, ...]


class Model(torch.nn.Module):
    """Runs a file's subgraph. A batch of N is N independent runs. `load` describes the arguments."""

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
        signature: str | None = None,
        outputs: cutting.Outputs | None = None,
    ) -> None:
        super().__init__()
        backend, label = checked_choice(backend, gpu_info, hints, opencl_device)
        ends = None if outputs is None else cutting.listed(outputs)
        options = Options(backend, arithmetic, precision, limits or Limits(), gpu_info, hints, label, signature, ends)
        self._runner = _open(source, options, None if device is None else parse_device(device))
        _ = self.device  # so that a missing back end is an error here, and not at the first call

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return tuple(self._runner.checkers[None].tensors)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._runner.results[None]

    @property
    def signatures(self) -> dict[str, Signature]:
        return {name: Signature(self, name) for name in self._runner.file.signatures}

    @property
    def metadata(self) -> Metadata | None:
        """The file's TFLITE_METADATA, if it has any."""
        return self._runner.metadata

    @property
    def device(self) -> torch.device:
        """Where the model computes. Inputs may be anywhere."""
        return self._runner.placement.device

    def forward(self, /, *inputs: torch.Tensor, **named: torch.Tensor) -> Result:
        results = self._call(None, inputs, named)
        return results[0] if len(results) == 1 else tuple(results)

    def trace(self, /, *inputs: torch.Tensor, **named: torch.Tensor) -> dict[int, torch.Tensor]:
        """The inputs and every operator's result, unfused, by index in the file. The state stays as it is."""
        batch = self._runner.checkers[None](inputs, named)
        return {index: batch.present(result) for index, result in self._runner.trace(self._runner.main, batch).items()}

    def steps(self, batch_size: int = 1, signature: str | None = None) -> list[Step]:
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        entry = self._runner.entry_as_declared(self._runner.subgraph_index(signature))
        self._runner.drop_failing_triton()
        steps, remaining = self._runner.engine.steps(entry, batch_size), entry.lowered.remaining
        if remaining:
            why = f"{remaining[0].name} depends on the data or is too long to unroll, so from there on each sample "
            why += "runs alone on the CPU, outside the captured graph"
            steps.append(Step(tuple(operator.name for operator in remaining), "reference", "per_sample", why))
        return steps

    def explain(self, batch_size: int = 1, signature: str | None = None) -> str:
        rows = [("+".join(s.operators), f"{s.backend}.{s.kernel}", s.why) for s in self.steps(batch_size, signature)]
        first, second = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
        lines = [f"{number:3}  {a:{first}}  {b:{second}}  {why}" for number, (a, b, why) in enumerate(rows)]
        return "\n".join([f"{len(rows)} steps on {self._runner.placement.where} for a batch of {batch_size}", *lines])

    def reset_state(self, samples: Any = None) -> None:
        """Forget the state of these samples, given as indices or a mask. With none, any batch size may follow."""
        self._runner.reset_state(samples)

    def extra_repr(self) -> str:
        options = self._runner.options
        inputs, outputs = (
            ", ".join(f"{str(info.dtype).removeprefix('torch.')}{list(info.shape)}" for info in side)
            for side in (self.inputs, self.outputs)
        )
        return f"{inputs} -> {outputs}, backend={options.backend!r}, arithmetic={options.arithmetic!r}"

    def _call(self, name: str | None, inputs: Sequence[Any], named: dict[str, Any]) -> list[torch.Tensor]:
        runner = self._runner
        if torch.compiler.is_dynamo_compiling() or torch.compiler._is_exporting_flag:
            return traced_call(runner.key, name, runner.turn, inputs, named)
        if torch.jit.is_tracing():
            raise RuntimeError("torch.jit cannot trace a Model; use torch.export, or to_torch for plain operators")
        # Importing torch's compiler takes seconds, so it is only kept out once something else has loaded it.
        return (_call_uncompiled if "torch._dynamo" in sys.modules else Runner.call)(runner, name, inputs, named)

    def _call_signature(self, name: str, /, *inputs: torch.Tensor, **named: torch.Tensor) -> Result:
        """A signature that was pickled in format 1 names this method."""
        return self.signatures[name](*inputs, **named)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """torch moves and casts modules through this. A probe shows whether `fn` moves, and where to."""
        current = self._runner.device
        moved = fn(torch.empty(0, device=current)).device
        if moved != current:
            self._runner.move(moved)
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        state, device = dict(super().__getstate__()), self._runner.requested_device
        state["_variables"] = {name: x.clone() for name, x in state.pop("_runner").state.tensors.items()}
        # A tensor stands for the device, so that torch.load's map_location applies.
        state["_device"] = None if device is None else torch.empty(1, device=device)
        stored = FORMAT_VERSION, self._runner.content, self._runner.options.stored()
        return state | dict(zip(_STORED_KEYS, stored, strict=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        _check_version(state["format_version"])
        own = *_STORED_KEYS, "_variables", "_device"
        super().__setstate__({name: value for name, value in state.items() if name not in own})
        device = None if state["_device"] is None else state["_device"].device
        self._runner = Runner(state["content"], Options.restore(state["options"]), device)
        self._runner.state = State(state.get("_variables"))
        self._runner.state.move(torch.clone)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Only tensors, so that weights_only loading and safetensors take it."""
        options = json.dumps(self._runner.options.stored()).encode()
        destination[prefix + "format_version"] = torch.tensor(FORMAT_VERSION, device="cpu")
        for key, content in ("content", self._runner.content), ("options", options):
            destination[prefix + key] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        for name, x in self._runner.state.tensors.items():
            destination[prefix + _STATE_PREFIX + name] = x.clone()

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
        """The file and what decides its results are taken over. The machine and the limits stay this model's."""
        keys = [prefix + key for key in _STORED_KEYS]
        if keys[0] in state_dict:
            _check_version(int(state_dict[keys[0]]))
        variables = {key: x for key, x in state_dict.items() if key.startswith(prefix + _STATE_PREFIX)}
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in (*keys, *variables)]
        missing_keys += [key for key in keys if key not in state_dict]
        if all(key in state_dict for key in keys):
            content, text = (state_dict[key].cpu().numpy().tobytes() for key in keys[1:])
            stored, own = Options.restore(json.loads(text)), self._runner.options
            options = replace(stored, **{name: getattr(own, name) for name in _RECEIVERS_OPTIONS})
            if (content, options) != (self._runner.content, self._runner.options):
                self._runner = Runner(content, options, self._runner.requested_device)
            self._runner.state = State({key.removeprefix(prefix + _STATE_PREFIX): x for key, x in variables.items()})
            self._runner.state.move(torch.clone)


_call_uncompiled = torch._disable_dynamo(Runner.call)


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
    signature: str | None = None,
    outputs: cutting.Outputs | None = None,
) -> Model:
    """Open a .tflite file, given as a path or as bytes.

    `backend` is "cuda", "triton", "opencl", "reference" (plain torch), or "auto" for the fastest one installed.
    `device=None` follows the back end. `arithmetic` names the runtime whose bits integer operators give.
    `precision="float16"` halves the float tensors around convolutions. `gpu_info` and `hints` steer the choice of
    kernels. `opencl_device` is a pyopencl device, its label, or part of its name.
    `signature` makes the model run that signature. `outputs` ends its graph at those tensors, or at "logits".
    """
    return Model(
        source, device, backend, arithmetic, precision, gpu_info, opencl_device, limits, hints, signature, outputs
    )


def runner_of(model: Model) -> Runner:
    """For the package's own tools. It is no part of the public interface."""
    return model._runner


def _open(source: Source, options: Options, device: torch.device | None) -> Runner:
    if isinstance(source, bytes | bytearray | memoryview):
        return Runner(unbundled(bytes(source), options.limits), options, device)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"the source must be a path or bytes, got {type(source).__name__}")
    try:
        return Runner(read_content(source, options.limits), options, device)
    except FileNotFoundError:
        raise ModelNotFoundError(f"{source}: no such file") from None
    except OSError as error:
        raise ModelError(f"{source}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"{source}: {error}") from error.__cause__


def _check_version(version: int) -> None:
    if not 1 <= version <= FORMAT_VERSION:
        raise ModelError(f"this model was stored in format {version}; upgrade tflite-gpu-ops to open it")
