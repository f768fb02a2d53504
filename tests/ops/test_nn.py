import copy
import io
import pickle
import types

import pytest
import torch

import tflite_gpu_ops as tgo

from ..support.operators import DEVICE, assert_close, random
from ..test_stored import opened, receiver
from .test_quantized_gemm import gemmlowp, vector


def in_float64(module, x):
    with torch.no_grad():
        return copy.deepcopy(module).cpu().double()(x.cpu().double())


def linears():
    return torch.nn.Linear(40, 9, device=DEVICE), torch.nn.Linear(17, 9, bias=False, device=DEVICE)


@pytest.mark.parametrize(("int8", "noise"), [(False, 3e-6), (True, 2e-2)])
def test_fc_fc_add(int8, noise, run):
    (first, second), x0, x1 = linears(), random(5, 40), random(5, 17)
    module = tgo.nn.FCFCAdd.from_torch(first, second, activation="tanh", int8=int8)
    want = (in_float64(first, x0) + in_float64(second, x1)).tanh()
    assert module.w0.dtype == (torch.int8 if int8 else torch.float32)
    assert_close(run("fc_fc_add_matrix", module, x0, x1), want, noise=noise)


@pytest.mark.parametrize(
    ("kernel", "algorithm", "options"),
    [
        ("convolution", "auto", {"stride": 2, "padding": 1, "groups": 2}),
        ("depthwise", "auto", {"groups": 6, "padding": "same", "bias": False}),
        ("convolution_winograd", "winograd", {"padding": 1}),
        ("convolution_winograd", "winograd", {"bias": False}),
    ],
)
def test_conv2d_converts_no_weights_at_a_call(kernel, algorithm, options, run, monkeypatch):
    from tflite_gpu_ops.backends.triton_kernels.heuristics import weights, winograd

    monkeypatch.delattr(weights, "gathering_launch")
    without_filters = types.SimpleNamespace(**vars(winograd.winograd))
    del without_filters.FILTER, without_filters.transformed_filters
    monkeypatch.setattr(winograd, "winograd", without_filters)
    conv, x = torch.nn.Conv2d(6, 12, 3, device=DEVICE, **options), random(2, 6, 7, 9)
    module = tgo.nn.Conv2d.from_torch(conv, activation="relu", algorithm=algorithm)
    assert_close(run(kernel, module, x), in_float64(conv, x).relu(), noise=2e-5)


def test_conv2d_gives_the_memory_format_of_the_module_that_it_replaces():
    conv, x = torch.nn.Conv2d(6, 12, 3, device=DEVICE), random(2, 6, 7, 9)
    module = tgo.nn.Conv2d.from_torch(conv)
    for layout in torch.contiguous_format, torch.channels_last, torch.contiguous_format:
        want = conv.to(memory_format=layout)(x).stride()
        assert module.to(memory_format=layout)(x).stride() == tgo.nn.Conv2d.from_torch(conv)(x).stride() == want


@pytest.mark.parametrize(
    "options", [{}, {"stride": (2, 1), "padding": 1, "bias": False}, {"padding": "same", "dilation": 2, "groups": 2}]
)
def test_conv2d_prints_and_has_the_attributes_of_torchs(options):
    conv = torch.nn.Conv2d(4, 6, (3, 2), **options)
    module = pickle.loads(pickle.dumps(tgo.nn.Conv2d.from_torch(conv)))
    assert repr(module) == repr(conv)
    for name in *conv.__constants__, "transposed":
        assert getattr(module, name) == getattr(conv, name)


@pytest.mark.parametrize("name", ["conv2d", "conv2d_depthwise", "fc_fc_add", "quantized_linear"])
def test_a_module_that_the_first_release_stored_prints(name):
    assert repr(opened(name)) == repr(receiver(name)).replace("padding=same", "padding=(1, 1)")


def test_modules_print_what_they_add():
    first, second = linears()
    conv = tgo.nn.Conv2d(random(2, 1, 1, 1), random(2), activation="leaky_relu", negative_slope=0.2, algorithm="simd")
    assert repr(conv).endswith("stride=(1, 1), activation=leaky_relu, negative_slope=0.2, algorithm=simd)")
    bilinear = torch.nn.Bilinear(40, 17, 9).extra_repr()
    assert repr(tgo.nn.FCFCAdd.from_torch(first, second)) == f"FCFCAdd({bilinear})"
    both = tgo.nn.FCFCAdd.from_torch(first, second, activation="relu", int8=True)
    assert repr(both) == f"FCFCAdd({bilinear}, int8=True, activation=relu)"
    assert repr(quantized_linear(second)) == f"QuantizedLinear({second.extra_repr()}, out_dtype=torch.int8)"


def test_conv2d_follows_an_attribute_that_is_set():
    conv, x = torch.nn.Conv2d(3, 4, 3, device=DEVICE), random(1, 3, 8, 8)
    module = tgo.nn.Conv2d.from_torch(conv)
    for each in conv, module:
        each.stride, each.padding = (2, 2), (1, 0)
    module.activation = "relu"
    for name, value in ("algorithm", "winograd"), ("padding_mode", "reflect"):
        with pytest.raises(ValueError, match=name):
            setattr(module, name, value)
    assert_close(module(x), in_float64(conv, x).relu())


def test_conv2d_refuses_what_it_cannot_be():
    with pytest.raises(ValueError, match="padding_mode"):
        tgo.nn.Conv2d.from_torch(torch.nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect"))
    with pytest.raises(ValueError, match="winograd"):
        tgo.nn.Conv2d.from_torch(torch.nn.Conv2d(1, 1, 5), algorithm="winograd")


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_quantized_linear_is_the_gemm(dtype, run):
    x, weight, bias = random(2, 3, 50, dtype=dtype), random(7, 50, dtype=dtype), vector(range(-300, 400, 100))
    options = {"x_zero_point": 100, "weight_zero_point": 111, "out_zero_point": 4, "out_dtype": torch.int16}
    options |= {"multiplier": vector(range(2**30, 2**30 + 7)), "shift": -8, "clamp": (-2000, 3000)}
    got = run("quantized_gemm", tgo.nn.QuantizedLinear(weight, bias, **options), x)
    assert torch.equal(got.cpu(), gemmlowp(x.view(6, 50), weight, bias, **options).view(2, 3, 7))


def quantized_linear(linear):
    return tgo.nn.QuantizedLinear.from_torch(linear, x_scale=0.01, x_zero_point=-9, out_scale=0.02, out_zero_point=3)


def test_quantized_linear_from_a_float_one(run):
    linear, x = linears()[0], random(30, 40, dtype=torch.int8)
    want = in_float64(linear, (x.double() + 9) * 0.01) / 0.02 + 3
    assert (run("quantized_gemm", quantized_linear(linear), x).cpu() - want).abs().max() < 1.5


MODULES = {
    "fc": lambda: (tgo.nn.FCFCAdd.from_torch(*linears(), int8=True), (random(2, 40), random(2, 17))),
    "conv": lambda: (
        tgo.nn.Conv2d.from_torch(torch.nn.Conv2d(3, 4, 3, device=DEVICE), algorithm="winograd"),
        (random(1, 3, 6, 6),),
    ),
    "gemm": lambda: (quantized_linear(linears()[0]), (random(2, 40, dtype=torch.int8),)),
}


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_stored_modules_give_the_same_results(make):
    (module, inputs), (other, _), file = make(), make(), io.BytesIO()
    torch.save(module.state_dict(), file)
    assert not list(module.parameters())
    with tgo.use_backend("triton"):
        want = module(*inputs)
        assert not torch.equal(other(*inputs), want)
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for twin in other, copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module.cpu().to(DEVICE):
            assert torch.equal(twin(*inputs), want)


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_modules_cast_compile_and_export(make):
    module, inputs = make()
    want = module(*inputs)
    # These transform Winograd's filters at each call, in float32.
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="aot_eager")(*inputs), want)
    torch.testing.assert_close(torch.export.export(module, inputs).module()(*inputs), want)
    halved = module.half()(*(x.half() if x.is_floating_point() else x for x in inputs))
    torch.testing.assert_close(halved.float(), want.float(), atol=5e-3, rtol=5e-3)
