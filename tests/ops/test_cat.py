import cProfile
import itertools
import pstats

import pytest
import torch

from tflite_gpu_ops.backends.triton_kernels.heuristics import concat
from tflite_gpu_ops.ops import cat
from tflite_gpu_ops.ops.arguments import is_channels_last

from ..support.operators import SPECIAL_VALUES, bits, misaligned, random, scattered


def check(run, kernel, tensors, dim):
    got, want = run(kernel, cat, tensors, dim), torch.cat(tensors, dim)
    assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride())
    assert torch.equal(bits(got), bits(want))


def images(dim, sizes, dtype=torch.float16):
    shapes = [[size if axis == dim else (2, 6, 5, 7)[axis] for axis in range(4)] for size in sizes]
    return [random(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last) for shape in shapes]


@pytest.mark.parametrize("tiling", [None, concat.ConcatTiling(32, 4, 1)])
@pytest.mark.parametrize(
    ("variant", "dim", "sizes"),
    [
        ("aligned_channels", 1, (8, 24)),
        ("aligned_channels", 1, (4, 12)),
        ("any_channels", 1, (3, 5, 7)),
        ("any_channels", 1, (24, 58, 30, 17)),
        ("any_channels", 1, (300, 301)),
        ("flat_height", 2, (3, 2, 4)),
        ("flat_width", 3, (2, 9)),
        ("any_axis", 0, (1, 3)),
        ("any_axis", 1, (5,)),
    ],
)
def test_each_variant(variant, dim, sizes, tiling, run, monkeypatch):
    if tiling:
        monkeypatch.setattr(concat, "_tiling", lambda *_: tiling)
    check(run, f"concat_{variant}", images(dim, sizes), dim)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int16", "bfloat16", "float32", "int64", "float64", "complex64", "complex128"]
)
def test_any_dtype(dtype, run):
    check(run, "concat_any_axis", [random(n, 2, 3, 1, 5, dtype=getattr(torch, dtype)) for n in (1, 2)], 0)


def test_special_values_keep_their_bits(run):
    x = random(2, 4)
    x[0] = torch.tensor([*SPECIAL_VALUES, -0.0])
    check(run, "concat_any_channels", [x, x[:, :3]], -1)


@pytest.mark.parametrize("count", [17, 70])
def test_many_inputs(count, run):
    check(run, "concat_any_channels", [random(9, 1 + index % 5) for index in range(count)], 1)


def test_work_grows_as_the_number_of_inputs():
    def calls(count):
        tensors = [torch.full((2, 3), index) for index in range(count)]
        with cProfile.Profile() as profile:
            got = cat(tensors, 1)
        assert torch.equal(got, torch.cat(tensors, 1))
        return pstats.Stats(profile).total_calls

    calls(2)
    assert calls(400) < 4.2 * calls(100)


def test_mixed_strides(run):
    a, b, c = images(1, (3, 4, 5))
    check(run, "concat_any_channels", [a, b[:, ::2], c[:, 1:]], 1)
    check(run, "concat_flat_height", [a, scattered(b), misaligned(c), a[:1].expand(2, -1, -1, -1)], 1)


def test_empty_tensors(run):
    check(run, "concat_any_channels", [random(3, 0), random(3, 2), random(0), random(3, 1)], 1)
    check(run, None, [random(0, 2), random(0, 3)], 1)
    check(run, None, [random(0), random(0)], 0)


def test_the_memory_format_is_judged_as_torch_judges_it():
    for shape in itertools.product((1, 2), repeat=4):
        for order in itertools.permutations(range(4)):
            x = torch.empty(shape).permute(order)
            assert is_channels_last(x) == (torch._prims_common.suggest_memory_format(x) == torch.channels_last)
