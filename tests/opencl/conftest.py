from dataclasses import replace
from types import SimpleNamespace

import pytest

from tflite_gpu_ops.backends.opencl_fallback.device import open_device
from tflite_gpu_ops.ops import dispatch


@pytest.fixture(autouse=True)
def _kernels_are_chosen_anew():
    dispatch._kernel.cache_clear()


@pytest.fixture
def seen(monkeypatch):
    """What reaches the driver: the work group of each launch, and the direction of each copy."""
    import pyopencl as cl

    from tflite_gpu_ops.backends.opencl_fallback.launch import Enqueue, Transfer

    seen = SimpleNamespace(work_groups=[], copies=[], buffers=0, images=0, arguments=0)

    def watch(owner, name, note):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **named: (note(*args), real(*args, **named))[1])

    def count(name):
        return lambda *_: setattr(seen, name, getattr(seen, name) + 1)

    watch(Enqueue, "__call__", lambda launch: seen.work_groups.append(launch.work_group))
    watch(Transfer, "__call__", lambda transfer: seen.copies.append("up" if transfer.is_upload else "down"))
    watch(cl, "Buffer", count("buffers"))
    watch(cl, "create_image", count("images"))
    watch(cl, "Kernel", count("arguments"))
    return seen


@pytest.fixture
def limit(monkeypatch):
    """Makes the device report less than it has."""
    device = open_device(None)
    return lambda **fields: monkeypatch.setattr(device, "capacity", replace(device.capacity, **fields))
