"""A convolution's weights in the forms that its kernels read, for callers that convert them once."""

import torch

from ..backends.winograd import transformed_filters
from ..ir.operations import has_narrow_groups
from .convolution import Settings, unmet_need

Tensor = torch.Tensor


def in_kernel_order(weight: Tensor, groups: int) -> Tensor:
    """The same values with HWIO strides for narrow groups, and OHWI strides otherwise."""
    is_narrow = has_narrow_groups(weight.shape[1], weight.shape[0], groups)
    order, back = ((2, 3, 1, 0), (3, 2, 0, 1)) if is_narrow else ((0, 2, 3, 1), (0, 3, 1, 2))
    return weight.permute(order).contiguous().permute(back)


def may_use_winograd(weight: Tensor, settings: Settings) -> bool:
    may_win = settings.algorithm == "auto" and weight.dtype == torch.float32 and min(weight.shape[:2]) >= 64
    return (may_win or settings.algorithm == "winograd") and not unmet_need("winograd", weight, settings)


def packed(weight: Tensor, settings: Settings) -> tuple[Tensor, Tensor | None]:
    """A copy in the kernel's order, and Winograd's filters where they may be used."""
    copy = in_kernel_order(weight.clone(), settings.groups)
    if not may_use_winograd(weight, settings):
        return copy, None
    filters = transformed_filters(copy.permute(0, 2, 3, 1).cpu().double().numpy())
    return copy, torch.from_numpy(filters).to(weight.device)
