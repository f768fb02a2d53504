import pytest
import torch
from torch.nn.functional import linear

from tflite_gpu_ops.ops import fc_fc_add, fc_fc_add_int8

from ..support.operators import ACTIVATIONS, FLOATS, SPECIAL_VALUES, assert_close, exactly, random, scattered

CASES = [
    ("fc_fc_add_vector", (1,), (256, 256), 64),
    ("fc_fc_add_vector", (), (2500, 33), 7),
    ("fc_fc_add_vector", (2,), (1, 77), 1),
    ("fc_fc_add_matrix", (3, 25), (70, 129), 67),
    ("fc_fc_add_matrix", (16,), (128, 64), 32),
]


def layers(rows, depths, width, dtype=torch.float32):
    return [
        x
        for depth in depths
        for x in (
            random(*rows, depth, dtype=dtype),
            random(width, depth, dtype=dtype, scale=max(depth, 1) ** -0.5),
            random(width, dtype=dtype),
        )
    ]


def two_linears(*arguments):
    return linear(*arguments[:3]) + linear(*arguments[3:])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("kernel", "rows", "depths", "width"), CASES)
def test_float_weights(kernel, rows, depths, width, dtype, run):
    arguments = layers(rows, depths, width, dtype)
    assert_close(run(kernel, fc_fc_add, *arguments), exactly(two_linears, *arguments), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("kernel", "rows", "depths", "width"), CASES)
def test_int8_weights_over_their_whole_range(kernel, rows, depths, width, dtype, run):
    x0, _, b0, x1, _, _ = layers(rows, depths, width, dtype)
    w0, w1 = (random(width, depth, dtype=torch.int8) for depth in depths)
    w0[0], w1[0] = -128, 127
    got = run(kernel, fc_fc_add_int8, x0, w0, 0.0013, 127, b0, x1, w1, 0.0007, -128, None)
    want = exactly(two_linears, x0, (w0.double() - 127) * 0.0013, b0, x1, (w1.double() + 128) * 0.0007, None)
    assert_close(got, want, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("kernel", "rows", "depths", "width"), CASES[2:4])
def test_special_values_reach_only_their_row_and_pass_the_activation(kernel, rows, depths, width, activation, run):
    for value in SPECIAL_VALUES:
        arguments = layers(rows, depths, width)
        arguments[3].view(-1)[-1] = value
        want = ACTIVATIONS[activation](exactly(two_linears, *arguments))
        assert_close(run(kernel, fc_fc_add, *arguments, activation=activation), want)


def test_tanh_keeps_its_relative_accuracy_near_zero(run):
    x, one = torch.logspace(-8, 1.5, 200)[:, None] * random(1).sign().item(), random(1, 1).fill_(1)
    x = x.to(one.device)
    got = run("fc_fc_add_matrix", fc_fc_add, x, one, None, x, 0 * one, None, activation="tanh")
    torch.testing.assert_close(got.double(), x.double().tanh(), rtol=2e-6, atol=0)


@pytest.mark.parametrize("absent", [(2,), (5,), (2, 5)])
def test_any_strides_and_absent_biases(absent, run):
    arguments = [None if index in absent else scattered(x) for index, x in enumerate(layers((2, 3), (9, 5), 4))]
    assert_close(run("fc_fc_add_matrix", fc_fc_add, *arguments), exactly(two_linears, *arguments))


@pytest.mark.parametrize(
    ("kernel", "rows", "depths", "width"),
    [(None, (0,), (3, 4), 5), (None, (2,), (3, 4), 0), ("fc_fc_add_vector", (1, 2), (0, 4), 5)],
)
def test_empty(kernel, rows, depths, width, run):
    arguments = layers(rows, depths, width)
    assert_close(run(kernel, fc_fc_add, *arguments), exactly(two_linears, *arguments))
