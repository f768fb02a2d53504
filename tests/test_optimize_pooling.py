"""Max pools and squeeze-and-excite run our kernels in an optimized network, and give torch's values and strides."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import tflite_gpu_ops as tgo

from .support.operators import DEVICE, FLOATS, SPECIAL_VALUES, assert_close, random
from .support.optimizing import operators_of, our_kernels

LAYOUTS = torch.contiguous_format, torch.channels_last


class Net(nn.Module):
    """The convolution makes it worth rewriting."""

    def __init__(self, function):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 1)
        self.function = function

    def forward(self, x):
        return self.function(x), self.conv(x)


def excited(x):
    return functional.adaptive_avg_pool2d(x, 1).sigmoid() * x


POOLS = [
    nn.MaxPool2d(3, 2, 1),
    nn.MaxPool2d(3, 2, ceil_mode=True),
    nn.MaxPool2d((2, 3), (3, 4), (1, 0), ceil_mode=True),
    lambda x: functional.max_pool2d(x, 2),
    lambda x: torch.max_pool2d(x, [5, 1], 1, [2, 0]),
]
MEANS = {
    nn.AdaptiveAvgPool2d((1, 1)): {"our image_mean"},
    lambda x: x.mean([2, 3]): {"our image_mean"},
    excited: {"our image_mean", "sigmoid", "our scale_channels"},
    lambda x: x * x.mean((2, 3), keepdim=True): {"our image_mean", "our scale_channels"},
}


def image(layout, dtype=torch.float32):
    return random(2, 8, 8, 7, dtype=dtype).contiguous(memory_format=layout)


@torch.no_grad()
def compared(function, x, backend="triton"):
    """Our result, and the operators beside the convolution."""
    optimized = tgo.optimize(Net(function).to(DEVICE, x.dtype))
    with tgo.use_backend(backend):
        got = optimized(x)[0]
    with our_kernels():
        operators = operators_of(optimized, x).keys() - {"our conv2d", "copy"}
    assert got.stride() == function(x).stride()
    return got, operators


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pool", POOLS)
def test_a_max_pool(pool, layout):
    x = image(layout, torch.float16) - 2
    x[0, 0, 0, 0], x[0, 1, -1, -1], x[1, -1, 3, 2] = SPECIAL_VALUES
    got, operators = compared(pool, x)
    torch.testing.assert_close(got, pool(x), rtol=0, atol=0, equal_nan=True)
    assert operators == {"our max_pool"}


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("function", MEANS)
def test_a_mean_and_a_gate(function, dtype):
    x = image(torch.channels_last, dtype)
    got, operators = compared(function, x)
    assert_close(got, function(x.cpu().double()), dtype, noise=torch.finfo(dtype).eps + 1e-6)
    assert operators == MEANS[function]


@pytest.mark.parametrize(
    ("function", "layout"),
    [
        (nn.MaxPool2d(2, dilation=2), torch.channels_last),
        (nn.MaxPool2d(7), torch.channels_last),
        (nn.AdaptiveAvgPool2d(2), torch.channels_last),
        (lambda x: x.mean((1, 2)), torch.channels_last),
        (lambda x: x.mean((2, 3), dtype=torch.float64), torch.channels_last),
        (excited, torch.contiguous_format),
    ],
)
def test_what_stays_torchs(function, layout):
    x = image(layout)
    got, operators = compared(function, x, "reference")
    assert torch.equal(got, function(x))
    assert not [name for name in operators if name.startswith("our")]


@pytest.mark.parametrize("pool", [nn.MaxPool2d(3, padding=2), nn.MaxPool2d((9, 1))])
def test_torch_refuses_a_pool_that_does_not_fit(pool):
    with our_kernels(), pytest.raises(RuntimeError, match=r"pad should be|too small"):
        tgo.optimize(Net(pool).to(DEVICE))(image(torch.channels_last))


def test_a_new_setting_counts():
    optimized, x = tgo.optimize(Net(nn.MaxPool2d(2)).to(DEVICE)), image(torch.channels_last)
    with our_kernels():
        optimized(x)
        optimized.function.stride = 1
        assert torch.equal(optimized(x)[0], functional.max_pool2d(x, 2, 1))
