"""A CUDA graph built node by node. Unlike stream capture, this cannot be spoiled by what other threads do."""

import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_ubyte, c_uint64, c_void_p

import torch

from . import driver
from .kernel import KernelLaunch

_PROGRAMMATIC_EDGE = (c_ubyte * 8)(1, 0, 1)  # a CUgraphEdgeData: from port, to port, type


class KernelGraph:
    def __init__(self, launches: Sequence[KernelLaunch], prerequisites: Sequence[Sequence[int]] | None = None) -> None:
        """Launches that do not follow each other may run side by side. By default each follows the last."""
        self._launches = launches  # they keep their tensors alive
        self._nodes: list[c_void_p] = []
        self._changed: set[int] = set()
        graph = driver.create("cuGraphCreate", 0)  # kept, because its nodes name those of the executable
        weakref.finalize(self, driver.library().cuGraphDestroy, graph).atexit = False
        for index, launch in enumerate(launches):
            before = self._nodes[-1:] if prerequisites is None else [self._nodes[n] for n in prerequisites[index]]
            self._nodes.append(_append(graph, before, launch))
        self._executable = driver.create("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        weakref.finalize(self, driver.library().cuGraphExecDestroy, self._executable).atexit = False

    def aim_of(self, tensors: Sequence[torch.Tensor]) -> Callable[[torch.Tensor], None]:
        """A function that puts another tensor wherever these are arguments, for the replays from then on."""
        uses = [(n, at) for n, launch in enumerate(self._launches) for at in launch.positions_of(tensors)]

        def rebind(x: torch.Tensor) -> None:
            for index, position in uses:
                if self._launches[index].values[position] != x.data_ptr():
                    self._launches[index].values[position] = x.data_ptr()
                    self._changed.add(index)

        return rebind

    def __call__(self) -> None:
        device = self._launches[0].device
        for index in self._changed:
            node = self._launches[index].node()
            driver.call_on(
                device, "cuGraphExecKernelNodeSetParams_v2", self._executable, self._nodes[index], byref(node)
            )
        self._changed.clear()
        driver.call_on(device, "cuGraphLaunch", self._executable, c_void_p(driver.current_stream(device)))


def _append(graph: c_void_p, before: Sequence[c_void_p], launch: KernelLaunch) -> c_void_p:
    """A kernel that joins branches does not start early."""
    node = driver.create("cuGraphAddKernelNode_v2", graph, None, c_size_t(0), byref(launch.node()))
    for earlier in before:
        if launch.overlaps and len(before) == 1:
            driver.call(
                "cuGraphAddDependencies_v2", graph, byref(earlier), byref(node), _PROGRAMMATIC_EDGE, c_size_t(1)
            )
        else:
            driver.call("cuGraphAddDependencies", graph, byref(earlier), byref(node), c_size_t(1))
    return node
