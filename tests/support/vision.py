"""torchvision's networks, with batch norms that do something."""

import functools

import pytest
import torch


@functools.cache
def torchvision():
    try:
        return pytest.importorskip("torchvision")
    except RuntimeError:
        # Its compiled operators fit only the torch that it was built for. The import needs two of them.
        for name in "nms", "qnms":
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
        return pytest.importorskip("torchvision")


def with_statistics(module, seed=0):
    if seed is not None:
        torch.manual_seed(seed)
    for norm in module.modules():
        if hasattr(norm, "running_var"):
            for x in norm.weight, norm.running_var:
                x is None or torch.nn.init.uniform_(x, 0.5, 1.5)
            for x in norm.bias, norm.running_mean:
                x is None or torch.nn.init.normal_(x, std=0.2)
    return module.eval()


def network(name):
    return with_statistics(torchvision().models.get_model(name))


def timm():
    torchvision()
    return pytest.importorskip("timm")
