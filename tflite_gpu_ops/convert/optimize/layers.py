"""The classes that layers take once a graph does their work, so that a model shows what is left to torch.

A layer keeps its tensors, and still computes what it did if it is called alone.
"""

from collections.abc import Iterable

from torch import nn


class FusedConv2d(nn.modules.conv._ConvNd):
    forward = nn.Conv2d.forward
    _conv_forward = nn.Conv2d._conv_forward


class FoldedBatchNorm2d(nn.modules.batchnorm._BatchNorm):
    _check_input_dim = nn.BatchNorm2d._check_input_dim


class FusedReLU6(nn.Hardtanh):
    extra_repr = nn.ReLU6.extra_repr


_MARKED: dict[type, type] = {nn.Conv2d: FusedConv2d, nn.BatchNorm2d: FoldedBatchNorm2d, nn.ReLU6: FusedReLU6}
_KINDS = {marked: kind for kind, marked in _MARKED.items()}


def kind_of(module: nn.Module) -> type:
    return _KINDS.get(type(module), type(module))


def mark(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        if type(layer) in _MARKED:
            layer.__class__ = _MARKED[type(layer)]


def unmark(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        if type(layer) in _KINDS:
            layer.__class__ = _KINDS[type(layer)]
