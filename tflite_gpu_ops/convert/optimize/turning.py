"""Tensors that lie channels-last, for our convolutions, where the original model's would be contiguous.

Such a tensor is "turned". In a rewritten graph each value that may be has a flag beside it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ...ops.arguments import is_channels_last

Tensor = torch.Tensor


def is_plain(x: Any) -> bool:
    """Whether torch's operators keep a result contiguous with this as an operand."""
    if not isinstance(x, Tensor):
        return True
    return x.layout == torch.strided and not x.is_nested and x.is_contiguous() and not is_channels_last(x)


def restored(x: Any, is_turned: bool) -> Any:
    """With the original's strides, also those of its unit axes, by which torch chooses the layouts after it."""
    return x.contiguous().to(memory_format=torch.contiguous_format) if is_turned else x


def aligned(operands: Sequence[Any], flags: Sequence[bool]) -> tuple[Any, ...]:
    """An operator's operands, and then its result's flag. They stay turned only if the original's were all plain."""
    if not any(flags):  # under a compiler a flag may be symbolic, and then cannot be compared
        return *operands, False
    if all(flags) or all(flag or is_plain(x) for x, flag in zip(operands, flags, strict=True)):
        return *operands, True
    return *(restored(x, flag) for x, flag in zip(operands, flags, strict=True)), False
