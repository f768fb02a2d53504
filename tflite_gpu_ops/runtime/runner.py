"""A loaded file with its engine and its state. A `Model` wraps one, and the package's own tools work through it."""

import contextlib
import functools
import threading

import torch

from ..backends.placement import Placement, default_device, place, warn_once
from ..ir.operations import Shape
from .batching import Batch
from .call import run
from .engine import Engine
from .entry import Entry, GraphKey
from .loaded import LoadedFile
from .program import Program
from .state import State

_engine_lock = threading.Lock()


class Runner:
    def __init__(self, loaded: LoadedFile, device: torch.device | None, state: State | None = None) -> None:
        self.loaded, self.requested_device, self.state = loaded, device, state or State()
        self._engine: Engine | None = None

    @property
    def engine(self) -> Engine:
        """Made on demand, so that a model can be moved or unpickled where its back end is missing."""
        with _engine_lock:
            if self._engine is None:
                options, device = self.loaded.options, self.requested_device
                placement = place(options.backend, device, options.gpu_info, options.hints, options.opencl_device)
                if placement.advice:
                    warn_once(placement.advice)
                self._engine = Engine(placement, functools.partial(self.loaded.graph, placement), options.limits)
            return self._engine

    @property
    def placement(self) -> Placement:
        return self.engine.placement

    @property
    def device(self) -> torch.device:
        """Asking starts no engine."""
        if self._engine:
            return self._engine.placement.device
        return self.requested_device or default_device(self.loaded.options.backend)

    @property
    def declared_program(self) -> Program:
        """That of the first subgraph, at the file's own shapes."""
        return self.engine.program(self.loaded.declared_key())

    def move(self, device: torch.device) -> None:
        self.requested_device, self._engine = device, None
        self.state.move(lambda x: x.to(device))

    def reset_state(self) -> None:
        with self._engine.turn() if self._engine else contextlib.nullcontext():
            self.state = State()

    def entry(self, subgraph: int, shapes: tuple[Shape, ...], traces: bool = False) -> Entry:
        return self.loaded.entry(self._key(subgraph, shapes, traces))

    def run(self, subgraph: int, batch: Batch, traces: bool = False) -> list[torch.Tensor]:
        key = self._key(subgraph, batch.shapes, traces)
        entry = self.loaded.entry(key)
        results = run(entry, key, self.engine, self.state, batch)
        if entry.lowered.context.approximated:
            self.loaded.warn_of_approximations(entry)
        return results

    def trace(self, subgraph: int, batch: Batch) -> dict[int, torch.Tensor]:
        indices = self.entry(subgraph, batch.shapes, traces=True).wanted
        return dict(zip(indices, self.run(subgraph, batch, traces=True), strict=True))

    def _key(self, subgraph: int, shapes: tuple[Shape, ...], traces: bool) -> GraphKey:
        return GraphKey(subgraph, shapes, traces, self.state.shapes(self.loaded.initial_state))
