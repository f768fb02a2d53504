"""A CUDA graph built node by node. Unlike stream capture, this cannot be spoiled by what other threads do."""

import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_ubyte, c_uint64, c_void_p

from . import driver
from .kernel import KernelLaunch

_PROGRAMMATIC_EDGE = (c_ubyte * 8)(1, 0, 1)  # a CUgraphEdgeData: from port, to port, type


class KernelGraph:
    def __init__(self, launches: Sequence[KernelLaunch]) -> None:
        self._launches = launches  # they keep their tensors alive
        graph = driver.create("cuGraphCreate", 0)
        try:
            previous = None
            for launch in launches:
                previous = _append(graph, previous, launch)
            self._executable = driver.create("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        finally:
            driver.call("cuGraphDestroy", graph)
        weakref.finalize(self, driver.library().cuGraphExecDestroy, self._executable).atexit = False

    def __call__(self) -> None:
        driver.call("cuGraphLaunch", self._executable, c_void_p(driver.current_stream(self._launches[0].device)))


def _append(graph: c_void_p, previous: c_void_p | None, launch: KernelLaunch) -> c_void_p:
    node = driver.create("cuGraphAddKernelNode_v2", graph, None, c_size_t(0), byref(launch.node()))
    if previous is not None and launch.overlaps:
        driver.call("cuGraphAddDependencies_v2", graph, byref(previous), byref(node), _PROGRAMMATIC_EDGE, c_size_t(1))
    elif previous is not None:
        driver.call("cuGraphAddDependencies", graph, byref(previous), byref(node), c_size_t(1))
    return node
