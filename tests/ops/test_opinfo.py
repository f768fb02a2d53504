"""torch's own samples of each operator, through the one of ours that replaces it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

import tflite_gpu_ops as tgo
from tflite_gpu_ops import ops

from ..support.backends import HAS_GPU
from ..support.operators import DEVICE, FLOATS, assert_close, exactly

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def _beside_a_layer_of_zeros(x, weight, bias=None):
    return ops.fc_fc_add(x, weight, bias, x, torch.zeros_like(weight), None)


OPERATORS = {
    "softmax": (ops.softmax, torch.softmax),
    "softmax.with_dtype": (ops.softmax, torch.softmax),
    "cat": (ops.cat, torch.cat),
    "bmm": (ops.bmm, torch.bmm),
    "nn.functional.conv2d": (ops.conv2d, functional.conv2d),
    "nn.functional.linear": (_beside_a_layer_of_zeros, functional.linear),
}


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """The samples, and the calls that torch refuses. Workers share the file."""
    own = tmp_path_factory.getbasetemp() / "opinfo.pt"
    path = own.parent.with_name(own.name) if "PYTEST_XDIST_WORKER" in os.environ else own
    if not path.exists():
        subprocess.run([sys.executable, Path(__file__).parents[1] / "support" / "opinfo_samples.py", own], check=True)
        own.replace(path)
    return torch.load(path)


@pytest.mark.parametrize("name", OPERATORS)
def test_samples(name, run_once, stored):
    ours, theirs = OPERATORS[name]
    backend = run_once.backend
    dtypes = FLOATS if HAS_GPU or backend == "reference" else FLOATS[:1]  # what stands in for a GPU is slow
    samples = [sample for dtype in dtypes for sample in stored[0][name, dtype]]
    assert samples
    for arguments, options in samples:
        like, want = theirs(*arguments, **options), exactly(theirs, *arguments, **options)
        arguments = tree_map_only(torch.Tensor, lambda x: x.to("cpu" if backend == "opencl" else DEVICE), arguments)
        with tgo.use_backend(backend), ops.recorded_kernels() as ran:
            got = ours(*arguments, **options)
        assert [kernel.partition(".")[0] for kernel in ran] == [backend] * bool(like.numel())
        assert_close(got, want, like.dtype, 1e-14 if like.dtype == torch.float64 else 3e-6)
        assert got.is_contiguous() == like.is_contiguous()


@pytest.mark.parametrize("name", ["cat", "nn.functional.conv2d"])
def test_what_torch_refuses_is_refused(name, stored):
    for arguments, options in stored[1][name]:
        if "out" in options and options["out"] is arguments[0][-1]:
            continue  # an input that has the result's shape, which ours can write over
        with pytest.raises((TypeError, ValueError, IndexError, RuntimeError)):
            OPERATORS[name][0](*arguments, **options)
