import contextlib
import inspect

import pytest
import torch

from tflite_gpu_ops.ops import dispatch, launch_cache

from ..support.operators import Runner
from ..support.vendors import one_gpu_for_each_choice


def start_afresh():
    torch.manual_seed(0)
    dispatch._kernel.cache_clear()  # some tests force a tiling
    launch_cache._replays.clear()


@pytest.fixture(autouse=True)
def _fresh_start():
    start_afresh()


@pytest.fixture(params=["reference", "triton", pytest.param("opencl", marks=pytest.mark.opencl)])
def run(request):
    return Runner(request.param)


def pytest_pyfunc_call(pyfuncitem):
    """On OpenCL, a test that takes `run` is repeated for each distinct choice of kernels among the vendors."""
    if "run" not in pyfuncitem.funcargs or pyfuncitem.funcargs["run"].backend != "opencl":
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    with contextlib.closing(one_gpu_for_each_choice()) as gpus:
        for gpu in gpus:
            print(f"under the rules for {gpu.vendor}")
            start_afresh()
            with pytest.MonkeyPatch.context() as monkeypatch:
                own = {"run": Runner("opencl", gpu), "monkeypatch": monkeypatch}
                pyfuncitem.obj(**{name: own.get(name, value) for name, value in arguments.items()})
    return True


@pytest.fixture
def triton():
    return Runner("triton")


@pytest.fixture(params=["reference", "triton", pytest.param("opencl", marks=pytest.mark.opencl)])
def run_once(request):
    """Like `run`, but under the rules of the OpenCL device's own vendor only."""
    return Runner(request.param)
