"""Stream capture, the only way to record launches that torch or Triton make themselves."""

import ctypes
import sys
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Sequence
from types import FrameType

import torch

from ..backends.kernel import Launch
from ..backends.nvidia import driver

# These keep threads for progress bars, notebooks' sockets, queues and pinning, which do nothing that a capture forbids.
_HOUSEKEEPERS = (
    "tqdm._monitor",
    "ipykernel.",
    "IPython.core.history",
    "multiprocessing.queues",
    "torch.utils.data._utils.pin_memory",
)
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def is_alone() -> bool:
    """Whether no other thread could use the GPU now.

    During a capture, in any mode, the driver refuses to synchronize the device and torch to draw random numbers.
    """
    own = threading.get_ident()
    return all(thread == own or _is_housekeeping(frame) for thread, frame in sys._current_frames().items())


def _is_housekeeping(frame: FrameType) -> bool:
    """A thread is known by the outermost function that it runs. A notebook's subshell runs the user's code."""
    modules = [each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame)]
    outermost = next((module for module in reversed(modules) if module != "threading"), "")
    return outermost.startswith(_HOUSEKEEPERS) and outermost != "ipykernel.subshell"


class Capturer:
    """The stream and the memory pool of one engine's captures, whose replays never overlap.

    torch keeps a cuBLAS workspace for each stream, and frees it with any graph that was captured there. So no one else
    captures on this stream, and the workspace lies in a pool that lasts as long as any of these graphs.
    """

    def __init__(self, device: torch.device) -> None:
        idle = _idle_streams[device]
        self._stream = idle.pop() if idle else new_stream(device)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        weakref.finalize(self, idle.append, self._stream).atexit = False

    def capture(self, launches: Sequence[Launch]) -> Launch:
        sibling = next(iter(self._graphs), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool=None if sibling is None else sibling.pool(), capture_error_mode="thread_local")
            try:
                for launch in launches:
                    launch()
            finally:
                graph.capture_end()
        self._graphs.add(graph)
        return _Replay(graph, self._stream.device) if driver.is_usable() else graph.replay


class _Replay:
    """Holds its graph in a list, so that `driver.release` can drop it."""

    def __init__(self, graph: torch.cuda.CUDAGraph, device: torch.device) -> None:
        self._graphs = [graph]
        weakref.finalize(self, driver.release, device, self._graphs.clear).atexit = False

    def __call__(self) -> None:
        self._graphs[0].replay()


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that no one else has. torch.cuda.Stream lends one of a few, on which another thread may capture."""
    if driver.is_usable():
        return torch.cuda.ExternalStream(driver.new_stream(device), device)
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.check_error(torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
    return torch.cuda.ExternalStream(handle.value, device)
