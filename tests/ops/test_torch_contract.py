"""What torch expects of every custom operator."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import tflite_gpu_ops as tgo
from tflite_gpu_ops import ops
from tflite_gpu_ops.ops import dispatch, launch_cache

from ..support.backends import HAS_GPU
from ..support.calls import CALLS
from ..support.operators import assert_close, exactly, misaligned, random, scattered

each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def check(call, got, arguments):
    want = exactly(call.in_torch, *arguments)
    if got.is_floating_point():
        assert_close(got, want, noise=2e-5)
    else:
        assert torch.equal(got.cpu().double(), want)


class Spy(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments, options=None):
        self.seen = operator, arguments
        return operator(*arguments, **(options or {}))


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


@each_call
def test_opcheck(call):
    arguments = call.make_arguments(3)
    with Spy() as spy:
        call.function(*arguments)
    assert spy.seen[0].namespace == "tflite_gpu"
    assert set(torch.library.opcheck(*spy.seen).values()) == {"SUCCESS"}


@each_call
def test_one_compiled_graph_serves_any_batch_and_back_end(call):
    torch.compiler.reset()
    compiled = torch.compile(
        call.function, fullgraph=True, dynamic=True, backend="inductor" if HAS_GPU else "aot_eager"
    )
    for backend, batch in ("reference", 3), ("triton", 5):
        arguments = call.make_arguments(batch)
        with tgo.use_backend(backend), ops.recorded_kernels() as ran:
            check(call, compiled(*arguments), arguments)
        assert [name.partition(".")[0] for name in ran] == [backend]


@each_call
@pytest.mark.opencl
def test_a_compiled_graph_runs_on_opencl(call):
    torch.compiler.reset()
    arguments = [x.cpu() for x in call.make_arguments(3)]
    with tgo.use_backend("opencl"), ops.recorded_kernels() as ran:
        check(call, torch.compile(call.function, fullgraph=True, backend="aot_eager")(*arguments), arguments)
    assert [name.partition(".")[0] for name in ran] == ["opencl"]


def test_inductor_takes_the_result_with_its_strides():
    call = CALLS["cat"]
    arguments = call.make_arguments(2)
    check(call, torch.compile(lambda *tensors: call.function(*tensors) * 2, fullgraph=True)(*arguments) / 2, arguments)


@each_call
def test_export_with_a_dynamic_batch(call):
    example, arguments = call.make_arguments(3), call.make_arguments(8)
    batch = torch.export.Dim("batch")
    shapes = tuple({0: batch} if x.shape != y.shape else None for x, y in zip(example, arguments, strict=True))
    program = torch.export.export(Module(call.function), tuple(example), dynamic_shapes=(shapes,))
    assert "torch.ops.tflite_gpu." in program.graph_module.code
    check(call, program.module()(*arguments), arguments)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "quantized_gemm"])
def test_a_call_that_needs_a_gradient_raises(name):
    call = CALLS[name]
    for position in 0, -1:
        arguments = call.make_arguments(2)
        arguments[position].requires_grad_()
        with pytest.raises(RuntimeError, match=r"torch\.no_grad\(\)"):
            call.function(*arguments)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                assert not call.function(*arguments).requires_grad


def test_other_ways_to_ask_for_a_gradient_raise_too():
    x = random(2, 5)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no gradient"):
        ops.softmax(forward_ad.make_dual(x, x))
    with pytest.raises(RuntimeError, match="no gradient"):
        torch.func.grad(lambda x: ops.softmax(x).sum())(x)
    with pytest.raises(RuntimeError, match="no gradient"):
        torch.compile(ops.softmax, fullgraph=True, backend="aot_eager")(x.requires_grad_())


@pytest.mark.parametrize("name", [name for name in CALLS if "softmax" not in name])
def test_mismatched_arguments_raise_before_any_launch(name):
    call = CALLS[name]
    good = call.make_arguments(3)
    changes = [
        (ValueError, "shape|groups", lambda x: torch.cat([x, x, x[:1]]) if x.dim() < 4 else x[..., :1, :1, None]),
        (TypeError, "float64", torch.Tensor.double),
        (ValueError, "meta|cpu", torch.Tensor.cpu if HAS_GPU else lambda x: x.to("meta")),
    ]
    if name == "cat":  # which takes any mix of dtypes
        del changes[1]
    for position in range(1, min(len(good), 6)):
        for error, message, change in changes:
            with ops.recorded_kernels() as ran, pytest.raises(error, match=message):
                call.function(*good[:position], change(good[position]), *good[position + 1 :])
            assert not ran


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (IndexError, "dim is 2", lambda: ops.softmax(random(2, 2), 2)),
        (TypeError, "int32", lambda: ops.softmax(random(2, dtype=torch.int32))),
        (ValueError, "activation is 'mish'", lambda: ops.softmax(random(0), activation="mish")),
        (ValueError, "at least one", lambda: ops.cat([])),
        (ValueError, "no axes", lambda: ops.cat([random(), random()])),
        (ValueError, "does not fit", lambda: ops.conv2d(random(1, 1, 2, 9), random(1, 1, 3, 3))),
        (ValueError, "padding is", lambda: ops.conv2d(random(1, 1, 9, 9), random(1, 1, 3, 3), None, 2, "full")),
        (ValueError, "residual", lambda: ops.conv2d(random(1, 3, 3), random(1, 1, 3, 3), residual=random(1, 3, 3))),
        (ValueError, "negative_slope", lambda: ops.softmax(random(2), activation="relu", negative_slope=0.2)),
        (ValueError, "positive", lambda: ops.conv2d(random(1, 1, 9, 9), random(1, 1, 3, 3), stride=0)),
        (ValueError, "backend is 'metal'", lambda: tgo.use_backend("metal").__enter__()),
        (TypeError, "GpuInfo", lambda: tgo.use_backend("auto", "Adreno 740").__enter__()),
    ],
)
def test_bad_arguments_are_named(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_a_named_back_end_never_gives_way():
    with tgo.use_backend("cuda"), pytest.raises(tgo.BackendError, match="NVIDIA"):
        ops.softmax(torch.zeros(3))


def test_the_back_end_is_restored_and_belongs_to_one_thread():
    def in_a_new_thread():
        with ops.recorded_kernels() as own:
            ops.softmax(x)
        seen.extend(own)

    x, seen = random(3), []
    with tgo.use_backend("reference" if HAS_GPU else "triton"), ops.recorded_kernels() as ran:
        thread = threading.Thread(target=in_a_new_thread)
        thread.start(), thread.join()
    assert not ran
    in_a_new_thread()
    assert seen == ["triton.softmax_short_rows" if HAS_GPU else "reference.softmax"] * 2


@each_call
def test_with_64_bit_indices(call, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_TENSOR_BYTES", 0)
    arguments = call.make_arguments(3)
    with tgo.use_backend("triton"):
        check(call, call.function(*arguments), arguments)


@pytest.mark.gpu
def test_tensors_past_two_billion_values():
    x = torch.zeros(2**21 + 3, 1024, dtype=torch.float16, device="cuda")
    x[-2:] = random(2, 1024)
    assert_close(ops.softmax(x)[-2:], exactly(torch.softmax, x[-2:], 1), torch.float16)
    assert torch.equal(ops.cat([x, x[:, :3]], 1)[-2:], torch.cat([x[-2:], x[-2:, :3]], 1))
    images, weight = x.view(-1, 4, 4, 64).permute(0, 3, 1, 2), random(64, 64, 3, 3, dtype=torch.float16)
    want = exactly(torch.conv2d, images[-2:], weight, padding=1)
    assert_close(ops.conv2d(images, weight, padding=1)[-2:], want, torch.float16)


@pytest.mark.gpu
@each_call
def test_a_captured_graph_follows_its_inputs_though_the_first_call_is_inside_it(call):
    arguments, graph = call.make_arguments(4), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call.function(*arguments)
    for _ in range(2):
        call.function(*call.make_arguments(4))
        for x, fresh in zip(arguments, call.make_arguments(4), strict=True):
            x.copy_(fresh)
        graph.replay()
        check(call, result, arguments)


@pytest.mark.gpu
def test_each_kernel_waits_for_the_weights_that_the_one_before_it_writes():
    seed, x = random(512, 512, 3, 3), random(1, 512, 4, 4)
    for _ in range(20):
        seed = seed.roll(1)
        weight = ops.softmax(seed, 1)
        got = ops.conv2d(x, weight, ops.softmax(seed[0, :, 0, 0]))
        want = torch.conv2d(x.double(), seed.double().softmax(1), seed[0, :, 0, 0].double().softmax(0))
        assert_close(got, want.cpu(), noise=2e-5)


@pytest.mark.gpu
@each_call
def test_repeated_calls_from_many_threads_and_streams(call):
    def repeat(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            batches = [[laid_out(x) for x in call.make_arguments(3)] for _ in range(10)]
            for arguments, result in [(arguments, call.function(*arguments)) for arguments in batches]:
                check(call, result, arguments)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(repeat, range(4)))
    assert launch_cache._replays


def laid_out(x):
    return x.to(memory_format=torch.channels_last) if x.dim() == 4 else x


@pytest.mark.gpu
def test_a_repeated_call_notices_what_changed_and_keeps_no_tensor():
    gc.collect()
    a, b, before = random(4, 8), random(4, 8), torch.cuda.memory_allocated()
    for _ in range(2):
        for tensors in (
            [a, a],
            [a, b],
            [b, a],
            [a, misaligned(b)],
            [a, scattered(b)],
            [a[:3], b[:3]],
            [a.int(), b.int()],
        ):
            assert torch.equal(ops.cat(tensors, 1), torch.cat(tensors, 1))
    del tensors
    assert torch.cuda.memory_allocated() == before
