"""The processes that torchrun starts, or the only one."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1
    group: Any = None

    def device(self, options: Mapping[str, Any]) -> Any:
        """Those of one machine take its GPUs in turn. `options` are the model's."""
        device = options.get("device")
        backend = "opencl" if options.get("opencl_device") else options.get("backend") or "auto"
        takes_cuda = device == "cuda" or (device is None and backend in ("auto", "cuda", "triton"))
        if self.count > 1 and takes_cuda and torch.cuda.is_available():
            return f"cuda:{self.local_rank % torch.cuda.device_count()}"
        return device

    def gathered(self, value: Any) -> list:
        """Everyone's in the first process, and nothing in the others."""
        values = [value] * self.count if self.rank == 0 else []
        if self.count > 1:
            distributed.gather_object(value, values or None, group=self.group)
        return values

    def broadcast(self, value: Any) -> Any:
        """The first process's, in all."""
        values = [value]
        if self.count > 1:
            distributed.broadcast_object_list(values, group=self.group)
        return values[0]


@contextlib.contextmanager
def joined() -> Iterator[Processes]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Processes()
        return
    group = None
    if distributed.is_initialized():  # by the user, maybe for tensors on GPUs alone
        group = distributed.new_group(backend="gloo")
    else:
        distributed.init_process_group("gloo")
    try:
        local = int(os.environ.get("LOCAL_RANK", "0")), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        yield Processes(distributed.get_rank(), distributed.get_world_size(), *local, group)
    finally:
        distributed.destroy_process_group(group)
