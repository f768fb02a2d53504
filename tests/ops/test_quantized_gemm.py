"""Against gemmlowp's steps in Python's own integers."""

import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.ops import quantized_gemm

from ..support.operators import DEVICE, random, scattered

INT32 = torch.iinfo(torch.int32)


def scaled(total, multiplier, shift):
    total = (total + 2**31) % 2**32 - 2**31
    total = min(max(total * 2 ** max(shift, 0), INT32.min), INT32.max)
    total, divisor = min((total * multiplier + 2**30) // 2**31, INT32.max), 2 ** max(-shift, 0)
    quotient, remainder = divmod(abs(total), divisor)
    return (quotient + (2 * remainder >= divisor)) * (1 if total > 0 else -1)


def gemmlowp(
    x, weight, bias, x_zero_point, weight_zero_point, multiplier, shift, out_zero_point, out_dtype, clamp=None
):
    totals = (x.cpu().long() - x_zero_point) @ (weight.cpu().long() - weight_zero_point).T
    totals += 0 if bias is None else bias.cpu()
    columns = (torch.as_tensor(value).expand(totals.shape).flatten().tolist() for value in (totals, multiplier, shift))
    result = torch.tensor(list(map(scaled, *columns)), dtype=torch.int64).view(totals.shape) + out_zero_point
    limits = torch.iinfo(out_dtype)
    return result.clamp(*(clamp or (INT32.min, INT32.max))).clamp(limits.min, limits.max).to(out_dtype)


def check(run, x, weight, bias, kernel="quantized_gemm", **options):
    defaults = {"x_zero_point": 0, "weight_zero_point": 0, "multiplier": 2**30, "shift": -7, "out_zero_point": 0}
    options = defaults | {"out_dtype": torch.int16} | options
    got, want = run(kernel, quantized_gemm, x, weight, bias, **options), gemmlowp(x, weight, bias, **options)
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0)
    return want


def vector(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("dtypes", "zero_points", "sizes"),
    [
        ("int8 int8 int8", (0, 0, 0), (64, 32, 128)),
        ("int8 int8 int8", (-7, 0, 5), (1, 67, 200)),
        ("int8 int8 int16", (-128, 127, -300), (70, 5, 33)),
        ("uint8 uint8 uint8", (128, 128, 128), (19, 40, 16)),
        ("uint8 uint8 uint8", (0, 255, 230), (33, 17, 1)),
        ("uint8 uint8 int16", (117, 140, 0), (130, 70, 97)),
        ("uint8 int8 int8", (120, 3, -9), (5, 9, 45)),
        ("int8 uint8 uint8", (1, 131, 100), (5, 9, 45)),
    ],
)
def test_types_and_zero_points(dtypes, zero_points, sizes, per_channel, run):
    (x_dtype, weight_dtype, out_dtype), (m, n, k) = (getattr(torch, name) for name in dtypes.split()), sizes
    x, weight = random(m, k, dtype=x_dtype), random(n, k, dtype=weight_dtype)
    x[0, ::2], weight[0] = torch.iinfo(x_dtype).min, torch.iinfo(weight_dtype).min
    pairs = [tgo.quantize_multiplier((1 + channel / n) / 200 / k**0.5) for channel in range(n)]
    multiplier, shift = map(vector, zip(*pairs, strict=True)) if per_channel else pairs[-1]
    options = dict(zip(("x_zero_point", "weight_zero_point", "out_zero_point"), zero_points, strict=True))
    bias = random(n, dtype=torch.int16).int() // 8 if per_channel else None
    want = check(run, x, weight, bias, multiplier=multiplier, shift=shift, out_dtype=out_dtype, **options)
    assert len(want.unique()) > 20


SCALINGS = [(2**30, -1), (2**30, -3), (3 << 29, -2), (INT32.max, -31), (0, 0), (0, -40), (2**30, 0), (2**30, 2)]
SCALINGS += [(1000, 20), (1, 31), (INT32.min, -17), (-(2**30), -2), (2**30, -32), (7, 40), (INT32.max, -70)]


@pytest.mark.parametrize("count", [6, 7, len(SCALINGS)])
def test_ties_and_overflow_with_one_scaling_for_each_channel(count, run):
    x, weight = torch.arange(-128, 128, dtype=torch.int8, device=DEVICE)[:, None], random(count, 1, dtype=torch.int8)
    multiplier, shift = map(vector, zip(*SCALINGS[:count], strict=True))
    for bias in 0, INT32.min, INT32.max - 5, 3000:
        check(run, x, weight.fill_(1), vector([bias] * count), multiplier=multiplier, shift=shift, out_zero_point=9)


@pytest.mark.parametrize(("multiplier", "shift"), SCALINGS)
def test_ties_and_overflow_with_one_scaling(multiplier, shift, run):
    x, weight = torch.arange(-128, 128, dtype=torch.int8, device=DEVICE)[:, None], random(4, 1, dtype=torch.int8)
    bias = vector([0, INT32.min, INT32.max - 5, 3000])
    check(run, x, weight.fill_(1), bias, multiplier=multiplier, shift=shift, out_zero_point=9)


@pytest.mark.parametrize("clamp", [(-5, 20), (3, 3), (-1000, 50), (200, 300)])
def test_clamp(clamp, run):
    check(run, *(random(9, 8, dtype=torch.int8) for _ in range(2)), None, out_dtype=torch.int8, clamp=clamp)


def test_any_strides_and_a_vector_beside_a_number(run):
    x, weight = scattered(random(9, 21, dtype=torch.uint8)), random(21, 6, dtype=torch.uint8).T
    check(run, x, weight, scattered(vector(range(6))), shift=scattered(vector(range(-9, -3))), weight_zero_point=99)


def test_a_sum_past_int32_wraps(run):
    x = random(1, 40000, dtype=torch.uint8).fill_(255)
    assert check(run, x, x, None, shift=-18).item() < 0


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (3, 0, 4), (2, 3, 0)])
def test_empty(m, n, k, run):
    x, weight, bias = random(m, k, dtype=torch.uint8), random(n, k, dtype=torch.uint8), random(n, dtype=torch.int16)
    check(run, x, weight, bias.int(), "quantized_gemm" if m * n else None, x_zero_point=3, weight_zero_point=4)
