"""The modules that are stored here. The pickles name this file's classes, so those must keep their names and code."""

import torch
from torch import nn

import tflite_gpu_ops as tgo

from ..support.vision import with_statistics


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU6())

    def forward(self, x):
        y = self.body(x)
        y += x
        return y


class EveryPattern(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(4, 4, 1)
        self.norm = nn.BatchNorm2d(4)
        self.blocks = nn.Sequential(Residual(), Residual())
        self.first = nn.Linear(5, 3)
        self.second = nn.Linear(5, 3, bias=False)
        self.last = nn.Linear(3, 2)
        self.register_buffer("offset", torch.randn(5))

    def forward(self, x):
        y = self.blocks(self.norm(self.stem(x)).relu())
        y = torch.cat([x, y], 1) + self.offset
        y = (self.first(y) + self.second(y.sin())).tanh()
        return self.last(y).softmax(-1)


class WithConstant(Residual):
    def forward(self, x):
        return self.body(x) * torch.arange(5.0)


class WithOption(Residual):
    def forward(self, x, scale=None):
        return self.body(x) if scale is None else self.body(x) * scale


class WithUnusedLayer(Residual):
    def forward(self, x):
        return x.softmax(1)


class SharedConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)
        self.norms = nn.ModuleList([nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.BatchNorm2d(4, affine=False)])
        self.unused = nn.Linear(2, 2)
        self.offset = torch.randn(5)

    def forward(self, x):
        for norm in self.norms:
            x = norm(self.conv(x))
        return x + self.offset


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(4, 4, 1)
        self.sequence = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
        self.blocks = nn.ModuleList([Residual()])

    def forward(self, x):
        y = self.blocks[0](self.sequence(self.layer(x)))
        return y + self.sequence[0](x) if x.sum() > 0 else y


class EveryOperator(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = CASES["conv2d_winograd"][0]()
        self.floats = CASES["fc_fc_add"][0]()
        self.int8 = CASES["fc_fc_add_int8"][0]()
        self.linear = CASES["quantized_linear"][0]()

    def forward(self, x):
        y = self.conv(x)
        y = tgo.ops.cat([self.floats(x, y), self.int8(x, y)], 1)
        y = tgo.ops.softmax(tgo.ops.bmm(y[0], y[1].mT), beta=0.5)
        return y, self.linear((x * 100).to(torch.int8))


def optimized(make):
    return lambda: tgo.optimize(with_statistics(make(), seed=None))


def two_linears(**options):
    return tgo.nn.FCFCAdd.from_torch(nn.Linear(5, 3), nn.Linear(5, 3, bias=False), activation="tanh", **options)


def per_channel_linear():
    return tgo.nn.QuantizedLinear.from_torch(
        nn.Linear(5, 3), x_scale=0.01, x_zero_point=-9, out_scale=0.02, out_zero_point=3
    )


def per_tensor_linear():
    weight = torch.randint(256, (3, 5), dtype=torch.uint8)
    zero_points = {"x_zero_point": 100, "weight_zero_point": 111, "out_zero_point": 4}
    return tgo.nn.QuantizedLinear(weight, None, **zero_points, multiplier=2**30, shift=-3, out_dtype=torch.int16)


def images():
    return (torch.rand(2, 4, 5, 5),)


# For each name, what makes the module with new random weights, and what makes its inputs.
CASES = {
    "conv2d": (lambda: tgo.nn.Conv2d.from_torch(nn.Conv2d(4, 6, 3, stride=2), activation="relu"), images),
    "conv2d_depthwise": (lambda: tgo.nn.Conv2d.from_torch(nn.Conv2d(4, 4, 3, groups=4, bias=False)), images),
    "conv2d_winograd": (lambda: tgo.nn.Conv2d.from_torch(nn.Conv2d(4, 4, 3, padding=1), algorithm="winograd"), images),
    "fc_fc_add": (two_linears, lambda: images() + images()),
    "fc_fc_add_int8": (lambda: two_linears(int8=True), lambda: images() + images()),
    "quantized_linear": (per_channel_linear, lambda: (torch.randint(-128, 128, (4, 5), dtype=torch.int8),)),
    "quantized_linear_uint8": (per_tensor_linear, lambda: (torch.randint(256, (4, 5), dtype=torch.uint8),)),
    "optimized_layer": (optimized(lambda: nn.Conv2d(4, 4, 3)), images),
    "optimized_sequence": (optimized(lambda: Residual().body), images),
    "optimized_network": (optimized(EveryPattern), images),
    "optimized_with_constant": (optimized(WithConstant), images),
    "optimized_with_option": (optimized(WithOption), images),
    "optimized_with_unused_layer": (optimized(WithUnusedLayer), images),
    "optimized_shared_convolution": (optimized(SharedConvolution), images),
    "optimized_children": (optimized(Branching), images),
    "optimized_around_branch": (optimized(lambda: nn.Sequential(nn.Conv2d(4, 4, 1), Branching())), images),
}
