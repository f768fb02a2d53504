import pytest
import torch

from tflite_gpu_ops.ops import softmax
from tflite_gpu_ops.selectors import GpuInfo

from ..support.operators import ACTIVATIONS, FLOATS, assert_close, exactly, misaligned, random, scattered

CASES = [
    ("softmax_cooperative", (3, 1001), -1),
    ("softmax_cooperative", (2, 4100), 1),
    ("softmax_short_rows", (7, 43, 21), 2),
    ("softmax_short_rows", (70, 64), -1),
    ("softmax_short_rows", (9, 197), -1),
    ("softmax_split", (3, 40001), -1),
    ("softmax_split", (2, 3001, 19), 1),
    ("softmax_strided", (2, 21, 9, 7), 1),
    ("softmax_strided", (2, 5, 200), 1),
    ("softmax_cooperative", (9, 259), 1),
    ("softmax_cooperative", (2, 1024), 1),
    ("softmax_split", (2, 36000), 1),
    ("softmax_strided", (33, 48), 0),
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("kernel", "shape", "dim"), CASES)
def test_each_kernel(kernel, shape, dim, dtype, run):
    x = random(*shape, dtype=dtype, scale=3)
    assert_close(run(kernel, softmax, x, dim), exactly(torch.softmax, x, dim), dtype)


@pytest.mark.parametrize(("kernel", "shape", "dim"), CASES)
def test_extreme_and_special_rows(kernel, shape, dim, run):
    fills = [
        lambda row: row.add_(30000),
        lambda row: row.sub_(30000),
        lambda row: row[:-2].fill_(-torch.inf),
        lambda row: row.fill_(-torch.inf),
        lambda row: row[-1].fill_(torch.inf),
        lambda row: row[len(row) // 2].fill_(torch.nan),
        lambda row: row.fill_(-torch.inf)[0].fill_(torch.nan),
        lambda row: row[1:].fill_(torch.finfo().min),
    ]
    for fill in fills:
        x = random(*shape)
        fill(x.movedim(dim, -1)[(0,) * (x.dim() - 1)])
        assert_close(run(kernel, softmax, x, dim), exactly(torch.softmax, x, dim))


@pytest.mark.parametrize("beta", [0.0, 0.37, -40.0])
@pytest.mark.parametrize(("kernel", "shape", "dim"), CASES[::3] + CASES[5:6])
def test_beta(kernel, shape, dim, beta, run):
    x = random(*shape)
    assert_close(run(kernel, softmax, x, dim, beta=beta), exactly(lambda x: (beta * x).softmax(dim), x))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_activation_is_part_of_the_one_kernel(activation, run):
    x = random(50, 5, scale=3)
    want = ACTIVATIONS[activation](exactly(torch.softmax, x, 1))
    assert_close(run("softmax_short_rows", softmax, x, activation=activation), want)


@pytest.mark.parametrize("view", [scattered, misaligned, lambda x: x.contiguous(memory_format=torch.channels_last)])
def test_any_strides(view, run):
    x = view(random(2, 5, 3, 7))
    got = run("softmax_strided", softmax, x, 1)
    assert_close(got, exactly(torch.softmax, x, 1))
    assert got.stride() == x.softmax(1).stride()


@pytest.mark.parametrize("shape", [(), (1,), (3, 1), (0,), (0, 5), (5, 0)])
def test_tiny_and_empty(shape, run):
    x = random(*shape)
    assert_close(run("softmax_short_rows" if x.numel() else None, softmax, x), exactly(torch.softmax, x, -1))


@pytest.mark.parametrize(("kernel", "shape"), [("cooperative", (2, 4, 5, 21)), ("short_rows", (2, 4, 6, 21))])
def test_a_described_gpu_gets_the_vendors_choice(kernel, shape, triton):
    x = random(*shape)
    got = triton(f"softmax_{kernel}", softmax, x, choice={"gpu_info": GpuInfo(name="Mali-G78")})
    assert_close(got, exactly(torch.softmax, x, -1))
