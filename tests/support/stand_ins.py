"""Fixtures that adjust what stands in for a GPU: Triton's interpreter and PoCL."""

import functools
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

_unoptimized_programs = {}


@pytest.fixture(scope="session", autouse=True)
def _triton_patches_its_language_once_for_each_launch():
    """It would do so at each call of a device function, which is a third of its time."""
    if torch.cuda.is_available() or not find_spec("triton"):
        yield
        return
    from triton.runtime import interpreter

    launch = interpreter.GridExecutor.__call__

    def launch_with_memory(*arguments, **named):
        with mock.patch.object(interpreter, "_patch_lang", functools.cache(interpreter._patch_lang)):
            return launch(*arguments, **named)

    with mock.patch.object(interpreter.GridExecutor, "__call__", launch_with_memory):
        yield


@pytest.fixture(scope="session", autouse=True)
def _triton_takes_a_constant_with_a_tensor_for_a_tensor():
    """Its compiler does. Its interpreter wraps such a result as a constant, which before 3.9 it then refuses."""
    if torch.cuda.is_available() or not find_spec("triton"):
        yield
        return
    from triton.language import constexpr
    from triton.language.semantic import TritonSemantic

    to_tensor = TritonSemantic.to_tensor

    def unwrapping(self, x, *arguments, **named):
        return to_tensor(self, x.value if isinstance(x, constexpr) else x, *arguments, **named)

    with mock.patch.object(TritonSemantic, "to_tensor", unwrapping):
        yield


@pytest.fixture(autouse=True)
def _pocl_optimizes_only_for_real_models(request, monkeypatch):
    """On small shapes, optimizing takes far longer than running."""
    if request.node.get_closest_marker("opencl") and "data" not in request.fixturenames:
        from tflite_gpu_ops.backends.opencl_fallback import compiler, device

        if device.open_device(None).handle.platform.name == "Portable Computing Language":
            monkeypatch.setattr(compiler, "_OPTIONS", [*compiler._OPTIONS, "-cl-opt-disable"])
            monkeypatch.setattr(compiler, "_programs", _unoptimized_programs)
