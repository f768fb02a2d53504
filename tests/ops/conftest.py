import pytest
import torch

from tflite_gpu_ops.ops import dispatch, launch_cache

from ..support.operators import Runner
from ..support.vendors import GPUS


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    dispatch._kernel.cache_clear()  # some tests force a tiling
    launch_cache._shortcuts.clear()


@pytest.fixture(
    params=[
        "reference",
        "triton",
        *(pytest.param(name, id=f"opencl-{name}", marks=pytest.mark.opencl) for name in GPUS),
    ]
)
def run(request):
    return Runner("opencl", GPUS[request.param]) if request.param in GPUS else Runner(request.param)


@pytest.fixture
def triton():
    return Runner("triton")
