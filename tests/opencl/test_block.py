"""An inverted residual block is one launch, with LiteRT's integers under any tiling."""

import pytest

from tflite_gpu_ops.backends.opencl_fallback.device import ByteDot
from tflite_gpu_ops.backends.opencl_fallback.heuristics import block
from tflite_gpu_ops.backends.opencl_fallback.heuristics.block_tiling import Tiling

from ..support.generators import Generator
from ..support.litert import check_against_litert, runtime_for
from ..support.networks import inverted_residual
from ..support.vendors import GPUS

pytestmark = pytest.mark.opencl


@pytest.mark.parametrize(
    ("dtype", "arithmetic", "size", "channels", "stride", "first_kernel", "padding", "tiling"),
    [
        ("uint8", "reference", (9, 11), (16, 48, 16), 1, 1, "SAME", Tiling(4, 3, 32, 4, 4, 2, 5, 2, 3)),
        ("int8", "reference", (10, 7), (8, 24, 11), 2, 1, "SAME", Tiling(3, 3, 16, 6, 3, 3, 2, 2, 1)),
        ("uint8", "reference", (13, 18), (3, 20, 7), 1, 3, "VALID", Tiling(2, 4, 64, 5, 7, 1, 3, 1, 5)),
        ("int8", "xnnpack", (7, 7), (12, 32, 12), 1, 1, "SAME", None),
        ("uint8", "xnnpack", (6, 9), (24, 24, 1), 2, 0, "SAME", None),
    ],
)
def test_a_block_equals_litert(dtype, arithmetic, size, channels, stride, first_kernel, padding, tiling, limit, monkeypatch):
    limit(has_own_local_memory=True, byte_dots=(ByteDot.PLAIN,))
    if tiling:
        monkeypatch.setattr(block, "best_tiling", lambda *_: tiling)
    content = inverted_residual(Generator(size[1], dtype), size, channels, stride, first_kernel, padding)
    options = {"oracle": runtime_for(arithmetic, content), "arithmetic": arithmetic, "gpu_info": GPUS["nvidia"]}
    assert check_against_litert(content, "opencl", **options) == ["opencl.block"]
