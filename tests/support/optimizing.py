"""Runs optimized modules beside their originals, and sees which operators do the work."""

import collections
import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tflite_gpu_ops as tgo

from .operators import DEVICE


def our_kernels(device=DEVICE):
    """`optimize` leaves a CPU's tensors, and some small ones, to torch unless a back end is named."""
    return tgo.use_backend("triton" if device == "cuda" else "reference")


class Operators(TorchDispatchMode):
    """Counts those that compute or copy. Ours begin with "our"."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        name = function.__name__.partition(".")[0].strip("_")
        if not function.is_view and name not in ("as_strided", "empty"):
            name = {"clone": "copy", "to_copy": "copy", "cudnn_batch_norm": "native_batch_norm"}.get(name, name)
            self.counts[f"our {name}" if function.namespace == "tflite_gpu" else name] += 1
        return function(*arguments, **(named or {}))


def operators_of(optimized, *inputs):
    """Of a call that finds its weights folded."""
    optimized(*copy.deepcopy(inputs))
    inputs = copy.deepcopy(inputs)
    with Operators() as seen:
        optimized(*inputs)
    return dict(seen.counts)


@torch.no_grad()
def assert_same_calls(optimized, original, x, tolerance=2e-5, exact_device=None):
    """The results, their strides, and what becomes of the input. The values are compared in float64."""
    mine, theirs, exact = x.clone(), x.clone(), x.to(exact_device, torch.double, copy=True)
    results = optimized(mine), original(theirs), copy.deepcopy(original).to(exact.device, torch.double)(exact)
    leaves = map(torch.utils._pytree.tree_leaves, zip(results, (mine, theirs, exact), strict=True))
    for got, like, want in zip(*leaves, strict=True):
        assert (got.dtype, _strides(got)) == (like.dtype, _strides(like))
        atol = (max(tolerance, 2e-3) if x.is_cuda else tolerance) * (1 + want.abs().max().item())
        torch.testing.assert_close(got.to(want), want, rtol=0, atol=atol)


def _strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
