"""The batched matrix product, which is a 1x1 convolution with weights for each sample."""

import functools

import torch

from ..ir.operations import DynamicConvolution, Window
from .activations import activation_epilogue
from .arguments import FLOATS, check_tensor, with_depth
from .call_forms import either, in_lower_precision, into
from .dispatch import CACHED_CALLS, Run, run
from .library import define

Tensor = torch.Tensor


def bmm(
    input: Tensor | None = None,
    mat2: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    a: Tensor | None = None,
    b: Tensor | None = None,
) -> Tensor:
    """torch.bmm. `a` and `b` are other names for `input` and `mat2`."""
    arguments = either("input", input, "a", a), either("mat2", mat2, "b", b), out_dtype
    return _bmm(*arguments) if out is None else into(out, _bmm, *arguments)


def _allocate(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    check_tensor("input", a, FLOATS, a.device, ("batch", "M", "K"))
    check_tensor("mat2", b, (a.dtype,), a.device, (a.shape[0], a.shape[2], "N"))
    if out_dtype not in (None, a.dtype, torch.float32):
        raise TypeError(f"out_dtype must be that of input, or torch.float32, got {out_dtype}")
    return a.new_empty((*a.shape[:2], b.shape[2]), dtype=out_dtype)


def _fill(y: Tensor, a: Tensor, b: Tensor, _: object) -> Run:
    a, transposed = with_depth(a), with_depth(b.mT)
    is_ohwi = transposed.is_contiguous()
    return run(_operation(*y.shape[1:], a.shape[2], is_ohwi), [a, transposed if is_ohwi else transposed.mT], [], y)


@functools.lru_cache(CACHED_CALLS)
def _operation(rows: int, columns: int, depth: int, is_ohwi: bool) -> DynamicConvolution:
    strides = (depth, 0, 0, 1) if is_ohwi else (1, 0, 0, columns)
    window = Window(1, 1, rows, depth, 1, rows, columns)
    return DynamicConvolution(window, 1, strides, activation_epilogue(), has_bias=False)


def _autocast(device_type: str, a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> list:
    """torch leaves alone a call that names its result's dtype."""
    return in_lower_precision(device_type, a, b, None) if out_dtype is None else [a, b, out_dtype]


_bmm = define("bmm(Tensor a, Tensor b, ScalarType? out_dtype=None) -> Tensor", _allocate, _fill, _autocast)
