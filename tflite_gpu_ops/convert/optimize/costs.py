"""Where our kernels beat torch's. Nothing is timed: these rules come from benchmarks/operators.py on an H100."""

import functools

import torch

from ...backends.trials import gpu_obstacle, missing_package, target_of
from ...ops.dispatch import choice

LARGE = 2**30  # the size that a compiler's tensors count as, since comparing a symbolic one would restrict it

# Times are in microseconds.
_CALL = 10.0  # of the host, for one torch operator
_LEVEL = 1.0  # a loss that is no more than the figures' noise
_PASS = 0.7e-6  # for each byte of a tensor that a pointwise operator reads and writes
_COPY = 3.7e-6  # for each byte of a tensor that changes its layout
# How much longer a multiply-add takes in our matrix kernels than in cuDNN's and cuBLAS's.
_HALF_LAG = 1.5e-9
_TF32_LAG = 24e-9  # we keep float32's accuracy, with three products for their one
_TF32_WAIT = 3.5e-3  # and for each step of the depth, where too few tiles hide that
_MOST_TAPS = 49  # that our depthwise kernel unrolls; more go to matrix tiles that are mostly empty
_MOST_POOL_TAPS = 25  # each is a load of its own in the kernel's code
_LARGE_BYTES = 2**24  # from here on, torch's softmax and cat take the GPU longer than our call takes the host
_LONG_ROW = 100_000  # torch gives a softmax's row to one block, however long it is


def is_forced() -> bool:
    """Whether `use_backend` has named a back end, whose kernels then run whatever they cost."""
    return choice.get().backend != "auto"


def may_run_ours(x: object) -> bool:
    """The quickest test, for calls that have nothing to gain without our kernels."""
    return isinstance(x, torch.Tensor) and (has_fast_kernels(x) or is_forced())


def has_fast_kernels(x: torch.Tensor) -> bool:
    if not x.is_cuda:
        return False
    if torch.compiler.is_compiling() or type(x) is not torch.Tensor:  # a trial would fail on fake tensors
        return _has_triton()
    return _has_fast_triton(x.device)


def uses_tf32(operator: str) -> bool:
    """Whether torch's "conv" or "matmul" may round float32 operands."""
    return torch._C._get_fp32_precision_getter("cuda", operator) == "tf32"


@functools.cache
def _has_fast_triton(device: torch.device) -> bool:
    """On Turing, torch's products use tensor cores and Triton's do not."""
    return not (target_of(device).is_turing or gpu_obstacle("triton", device))


def _has_triton() -> bool:
    is_turing = torch.cuda.is_available() and target_of(torch.device("cuda")).is_turing
    return not (is_turing or missing_package("triton"))


# torch.compile runs these instead of tracing them. This is `assume_constant_result`, without importing the compiler.
for _function in is_forced, uses_tf32, _has_triton:
    _function._dynamo_marked_constant = True  # type: ignore[union-attr]


def counted(size: int) -> int:
    return LARGE if torch.compiler.is_compiling() else size


def product_wins(outputs: int, depth: int, dtype: torch.dtype, spared: int, is_tf32: bool) -> bool:
    """Whether a matrix product of ours beats torch's and the `spared` pointwise operators after that."""
    if dtype == torch.float32 and not is_tf32:
        return True
    lag = outputs * _TF32_LAG + _TF32_WAIT if dtype == torch.float32 else outputs * _HALF_LAG
    return depth * lag <= _LEVEL + spared * _pass(outputs * dtype.itemsize)


def depthwise_wins(taps: int) -> bool:
    return taps <= _MOST_TAPS


def max_pool_wins(taps: int) -> bool:
    return taps <= _MOST_POOL_TAPS


def copies_pay(nbytes: int, copies: int, convolutions: int) -> bool:
    """Whether a row of convolutions gains more in channels-last than copies between layouts cost, at that size.

    Each but the first gains about a pass over its input.
    """
    return copies * max(_CALL, nbytes * _COPY) < (convolutions - 1) * _pass(nbytes)


def softmax_wins(nbytes: int, row: int, has_activation: bool) -> bool:
    return has_activation or nbytes >= _LARGE_BYTES or row >= _LONG_ROW


def cat_wins(nbytes: int, is_channels_last: bool, joins_convolutions: bool) -> bool:
    """A small one costs the host a little more than torch's, which the convolutions before it have saved."""
    return is_channels_last and (joins_convolutions or nbytes >= _LARGE_BYTES)


def _pass(nbytes: int) -> float:
    return max(_CALL, nbytes * _PASS)
