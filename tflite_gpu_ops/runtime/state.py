"""What a stateful model remembers between calls: a tensor for each variable, with a row for each sample."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..ir.indexing import Shape
from ..tensors import upload


class State:
    """Tensors are updated in place where they can be, so that a graph which the caller captured carries them on."""

    def __init__(self, tensors: Mapping[str, torch.Tensor] | None = None) -> None:
        self.tensors = dict(tensors or {})

    def check_batch(self, size: int) -> None:
        held = next((len(x) for x in self.tensors.values()), size)
        if held != size:
            raise ValueError(f"the model holds the state of {held} sample(s), but got {size}; call reset_state() first")

    def shapes(self, initial: Mapping[str, np.ndarray]) -> tuple[tuple[str, Shape], ...]:
        """Of the resource variables that have left their first shapes."""
        shapes = ((name, tuple(x.shape[1:])) for name, x in sorted(self.tensors.items()) if name.startswith("resource"))
        return tuple((name, shape) for name, shape in shapes if name not in initial or initial[name].shape != shape)

    def start(self, initial: Mapping[str, np.ndarray], size: int, device: torch.device) -> None:
        """Put what is held on the device, and add the variables that are new."""
        self.move(lambda x: x.to(device))
        for name, array in initial.items():
            if name not in self.tensors:
                self.tensors[name] = upload(array, device).expand(size, *array.shape).clone()

    def is_ready(self, names: Mapping[str, object], device: torch.device) -> bool:
        return names.keys() <= self.tensors.keys() and all(x.device == device for x in self.tensors.values())

    def update(self, values: Mapping[str, torch.Tensor]) -> None:
        for name, value in values.items():
            held = self.tensors.get(name)
            if held is not None and (held.shape, held.dtype) == (value.shape, value.dtype):
                held.copy_(value)
            else:
                with torch.inference_mode(False):
                    self.tensors[name] = value.clone()

    def reset_variables(self, subgraph: int) -> None:
        """Those that are tensors of one subgraph, and no resources."""
        self.tensors = {name: x for name, x in self.tensors.items() if not name.startswith(f"{subgraph}_")}

    def reset_samples(self, samples: Any, initial: Mapping[str, np.ndarray]) -> None:
        """`samples` are indices or a mask. A variable that `initial` lacks starts as zeros."""
        chosen = torch.as_tensor(samples, device="cpu")
        if chosen.dim() > 1 or (chosen.numel() and (chosen.is_floating_point() or chosen.is_complex())):
            raise ValueError("samples must be indices, or a mask with a bool for each sample")
        if not (self.tensors and chosen.numel()):
            return
        held = len(next(iter(self.tensors.values())))
        if chosen.dtype == torch.bool and chosen.shape != (held,):
            raise ValueError(f"the model holds the state of {held} sample(s), but the mask has {chosen.numel()}")
        indices = chosen.nonzero().flatten() if chosen.dtype == torch.bool else chosen.long().flatten()
        if ((indices < -held) | (indices >= held)).any():
            raise IndexError(f"the model holds the state of {held} sample(s), but got the indices {indices.tolist()}")
        if grown := [
            name for name, x in self.tensors.items() if name in initial and initial[name].shape != x.shape[1:]
        ]:
            raise ValueError(f"{grown[0]} has changed its shape, so only the whole batch can be reset")
        for name, x in self.tensors.items():
            x[indices] = upload(initial[name], x.device) if name in initial else 0

    def fit_batch(self, size: int) -> None:
        """One sample's state is handed to each of `size`. That of several others has no heir, and is dropped."""
        held = next((len(x) for x in self.tensors.values()), size)
        if held == 1 != size:
            self.move(lambda x: x.expand(size, *x.shape[1:]).clone())
        elif held != size:
            self.tensors = {}

    def move(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        with torch.inference_mode(False):
            self.tensors = {name: function(x) for name, x in self.tensors.items()}
