"""Each operator is called as the one of torch's that it replaces is, and follows autocast as that one does."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import tflite_gpu_ops as tgo
from tflite_gpu_ops import ops

from ..support.operators import DEVICE, SPECIAL_VALUES, assert_close, exactly, random
from .test_torch_contract import Module


def test_the_names_of_arguments():
    x, weight, stack = random(2, 3, 4, 4), random(5, 3, 1, 1), random(2, 3, 3)
    for want, *results in (
        (x.softmax(1), ops.softmax(input=x, dim=1), ops.softmax(x=x, axis=1), ops.softmax(x, 1, torch.float32)),
        (torch.cat([x, x], 2), ops.cat(tensors=(x, x), dim=2), ops.cat([x, x], axis=2)),
        (stack @ stack.mT, ops.bmm(input=stack, mat2=stack.mT), ops.bmm(a=stack, b=stack.mT)),
        (exactly(torch.conv2d, x, weight).to(x), ops.conv2d(input=x, weight=weight), ops.conv2d(x=x, weight=weight)),
        (exactly(torch.conv2d, x, weight).to(x), tgo.nn.Conv2d(weight)(input=x)),
    ):
        for got in results:
            torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "input is missing", lambda x: ops.softmax(dim=0)),
        (TypeError, "dim must not be None", lambda x: ops.softmax(x, None)),
        (TypeError, "x is another name for input", lambda x: ops.softmax(x, x=x)),
        (TypeError, "axis is another name for dim", lambda x: ops.cat([x], 1, axis=2)),
        (TypeError, "mat2 is missing", lambda x: ops.bmm(x)),
        (TypeError, "weight is missing", lambda x: ops.conv2d(x)),
        (TypeError, "dtype must be", lambda x: ops.softmax(x, 0, torch.int32)),
        (TypeError, "activation is 'relu'", lambda x: ops.softmax(x, 0, torch.float64, activation="relu")),
        (TypeError, "out_dtype", lambda x: ops.bmm(x, x, torch.float16)),
        (TypeError, "input must be torch.float32", lambda x: ops.bmm(x.double(), x.double())),
        (TypeError, r"tensors\[1\] must be a dense", lambda x: ops.cat([x, x.to_sparse()])),
        (TypeError, "out is torch.float16", lambda x: ops.softmax(x, out=x.half())),
        (TypeError, "out is torch.int32", lambda x: ops.cat([x], out=x.int())),
        (ValueError, "out is on meta", lambda x: ops.bmm(x, x, out=x.to("meta"))),
        (RuntimeError, "out requires a gradient", lambda x: ops.bmm(x, x, out=x.clone().requires_grad_() + 1)),
    ],
)
def test_what_cannot_be_served_is_named(error, message, call):
    with pytest.raises(error, match=message):
        call(random(2, 2, 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda library, x, out: library.softmax(x[0], 1, out=out),
        lambda library, x, out: library.bmm(x[0], x[1], out=out),
        lambda library, x, out: library.cat([x.half().to(memory_format=torch.channels_last)] * 2, 1, out=out),
    ],
)
def test_out(call):
    x = random(2, 2, 3, 3)
    want = call(torch, x, x.new_empty(0))
    empty, strided = x.new_empty(0), x.new_empty(*want.shape, 2)[..., 1]
    with torch.autocast(DEVICE):
        assert call(ops, x, empty) is empty
    assert torch.compile(call, fullgraph=True, backend="aot_eager")(ops, x, strided) is strided
    with pytest.warns(UserWarning, match="resized"):
        resized = call(ops, x, x.new_empty(1))
    for got in empty, strided, resized:
        torch.testing.assert_close(got, want)
    assert empty.stride() == want.stride()


@pytest.mark.parametrize(
    ("source", "dtype"),
    [("float16", "float32"), ("float32", "float16"), ("int8", "float32"), ("bfloat16", "float64"), ("float64", None)],
)
def test_softmax_casts_its_input_first(source, dtype, run_once):
    x, dtype = random(4, 5, 3, dtype=getattr(torch, source), scale=9), dtype and getattr(torch, dtype)
    if x.is_floating_point():
        x[:3, 0, 0] = torch.tensor(SPECIAL_VALUES)
    cast = x.to(dtype or x.dtype)
    kernel, noise = ("softmax_float64", 1e-14) if cast.dtype == torch.float64 else ("softmax_strided", 3e-6)
    got = run_once(kernel, ops.softmax, x, 1, dtype, beta=0.3)
    assert_close(got, (cast.cpu().double() * 0.3).softmax(1), cast.dtype, noise)


def test_cat_promotes(run_once):
    for dtypes in ("bool", "int8", "uint8"), ("float16", "bfloat16", "int64"), ("int32", "int32", "float64"):
        tensors = [
            random(*shape, dtype=getattr(torch, x)) for shape, x in zip([(2, 3), (2, 1), (0,)], dtypes, strict=True)
        ]
        got = run_once("concat_any_channels", ops.cat, tensors, 1)
        torch.testing.assert_close(got, torch.cat(tensors, 1), rtol=0, atol=0)


def test_results_that_are_wider_than_the_factors(run_once):
    a, b = random(2, 5, 7, dtype=torch.float16), random(2, 7, 3, dtype=torch.float16)
    got = run_once("convolution_simd", ops.bmm, a, b, torch.float32, on_opencl="convolution")
    assert_close(got, exactly(torch.bmm, a, b))
    weight, residual = random(4, 2, 1, 1, dtype=torch.float16), random(4, 5, 7)
    got = run_once("convolution", ops.conv2d, a, weight, residual=residual, algorithm="generic")
    assert_close(got, exactly(torch.conv2d, a, weight) + residual.cpu())


def _two_linears(x, weight, bias):
    return functional.linear(x, weight, bias) + functional.linear(x, weight)


# Ours, torch's, and the shapes of the arguments.
AUTOCAST = {
    "conv2d": (ops.conv2d, functional.conv2d, [(1, 3, 4, 4), (2, 3, 3, 3), (2,)]),
    "residual": (
        lambda x, weight: ops.conv2d(x, weight, residual=x),
        lambda x, weight: functional.conv2d(x, weight) + x,
        [(1, 3, 4, 4), (3, 3, 1, 1)],
    ),
    "bmm": (ops.bmm, torch.bmm, [(2, 3, 4), (2, 4, 5)]),
    "fc_fc_add": (lambda x, w, b: ops.fc_fc_add(x, w, b, x, w, None), _two_linears, [(2, 4), (3, 4), (3,)]),
    "softmax": (lambda x: ops.softmax(x, 1), lambda x: torch.softmax(x, 1), [(2, 5)]),
    "softmax with dtype": (lambda x: ops.softmax(x, 1, x.dtype), lambda x: torch.softmax(x, 1, x.dtype), [(2, 5)]),
    "cat": (lambda *tensors: ops.cat(tensors), lambda *tensors: torch.cat(tensors), [(2, 5), (1, 5)]),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("ours", "theirs", "shapes"), AUTOCAST.values(), ids=AUTOCAST)
def test_autocast(ours, theirs, shapes, dtype):
    for first in torch.float32, dtype:
        arguments = [random(*shapes[0], dtype=first), *(random(*shape) for shape in shapes[1:])]
        with torch.autocast(DEVICE, dtype):
            torch.testing.assert_close(ours(*arguments), theirs(*arguments), rtol=0.02, atol=0.04)


@pytest.mark.parametrize(("ours", "theirs", "shapes"), AUTOCAST.values(), ids=AUTOCAST)
def test_autocast_gives_torchs_dtypes_on_a_gpu(ours, theirs, shapes, monkeypatch):
    """Fake tensors go through the same rules, and need no GPU."""
    for name in "is_available", "is_bf16_supported":
        monkeypatch.setattr(torch.cuda, name, lambda *_: True)
    autocast = torch.autocast("cuda", torch.float16)
    monkeypatch.undo()
    with FakeTensorMode(), autocast:
        assert torch.is_autocast_enabled("cuda")
        for first in torch.float32, torch.float16:
            dtypes = [first] + [torch.float32] * (len(shapes) - 1)
            arguments = [torch.empty(x, dtype=y, device="cuda") for x, y in zip(shapes, dtypes, strict=True)]
            assert ours(*arguments).dtype == theirs(*arguments).dtype


def test_modules_follow_autocast_also_when_compiled_or_exported():
    conv, linear = torch.nn.Conv2d(3, 4, 3, device=DEVICE), torch.nn.Linear(4, 4, device=DEVICE)
    first, second = tgo.nn.Conv2d.from_torch(conv, algorithm="winograd"), tgo.nn.FCFCAdd.from_torch(linear, linear)
    network, x = Module(lambda x: second(*[first(x)] * 2)), random(1, 3, 6, 6)
    network.layers = torch.nn.ModuleList([first, second])
    exported = torch.export.export(network, (x,)).module()
    with torch.no_grad(), torch.autocast(DEVICE, torch.float16):
        want = 2 * linear(conv(x))
        for each in network, exported, torch.compile(network, fullgraph=True, backend="aot_eager"):
            torch.testing.assert_close(each(x), want, rtol=0.01, atol=0.01)
