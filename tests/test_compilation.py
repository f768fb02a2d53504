"""Kernels compile for GPUs that are not here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tflite_gpu_ops import cuda_kernels
from tflite_gpu_ops.recipe import Target

from .support.problems import model_problems

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("vendor", "architecture"), [("nvidia", "80"), ("nvidia", "90"), ("amd", "gfx942")])
def test_triton(vendor, architecture):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "tests.support.compile_kernels", vendor, architecture]
    compiled = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).split()
    assert set(compiled) == {
        *("concat", "convolution.constants", "convolution.matrix", "depthwise", "elementwise", "fc_fc_add", "pool"),
        *(
            "quantized_gemm",
            "quantized_softmax.in_fixed_point",
            "quantized_softmax.in_float32",
            "reduce",
            "softmax.normalize",
            "softmax.summarize",
            "softmax.whole",
        ),
        *("winograd.gather", "winograd.spread"),
    }


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_cuda(architecture):
    pytest.importorskip("cupy")
    target, compiled = Target("nvidia", architecture, 100), set()
    for kernel in filter(None, (cuda_kernels.select(target, *sample) for sample in model_problems())):
        kernel.compile()
        assert kernel.functions[0].binary.cubin.startswith(b"\x7fELF")
        compiled.add(kernel.name)
    assert compiled == {"convolution", "depthwise"}
