"""Real files and regression cases, from the folder that TFLITE_GPU_OPS_DATA names."""

import functools

import numpy as np
import pytest
import torch

from .support.backends import launched_kernels, load
from .support.litert import LiteRT, as_tuple, assert_same

SMALL = "resnet8_int8", "kws_int8", "ad01_int8"
LARGE = "mobilenet_v2_uint8", "mobilenet_v2_int8", "vww_int8"
CASES = (
    *("avg_pool_same_border_int8", "batch_reshape_baked_in", "broadcast_constant_first_rank5", "concat_uint8_rescale"),
    *("conv_same_stride_dilation_int8", "conv_stride_beyond_kernel", "depthwise_multiplier_int8"),
    *("fc_fc_add_shared_output", "fc_per_channel_keep_dims_int8", "mean_odd_axes_int8", "requantize_rounding_ties"),
    *("resize_bilinear_modes", "shared_tensor_inputs_and_outputs", "softmax_large_logits", "strided_slice_masks"),
    "transpose_conv_output_sizes",
)
CASES_WITH_CUDA_KERNELS = (
    *("conv_same_stride_dilation_int8", "depthwise_multiplier_int8", "fc_per_channel_keep_dims_int8"),
    "requantize_rounding_ties",
)


def on_triton(name):
    """Triton's interpreter would take minutes over the convolutional models."""
    return pytest.param(name, "triton", marks=[] if name == "ad01_int8" else [pytest.mark.gpu])


def on_opencl(name):
    return pytest.param(name, "opencl", marks=pytest.mark.opencl)


EVERYWHERE = [(name, backend) for name in SMALL + LARGE for backend in ("reference", "cuda")]
EVERYWHERE += [on(name) for name in SMALL + LARGE for on in (on_triton, on_opencl)]


@functools.cache
def expected(path):
    """Three inputs, and every tensor that LiteRT computes from them."""
    oracle = LiteRT(path.read_bytes(), keeps_tensors=True)
    (x,) = oracle.random_inputs(np.random.default_rng(0), 3)
    x[1] = x[1] / 8  # loud noise alone would saturate the same way every time
    written = [int(index) for operator in oracle.interpreter._get_ops_details() for index in operator["outputs"]]
    indices = [oracle.inputs[0]["index"], *written]
    tensors = dict(zip(indices, oracle.run([x], indices), strict=True))
    return torch.from_numpy(x), tensors, tensors[oracle.output_indices[0]]


@pytest.mark.parametrize(("name", "backend"), EVERYWHERE)
def test_every_tensor_equals_litert_singly_and_batched(data, name, backend):
    path = data / "models" / f"{name}.tflite"
    x, tensors, output = expected(path)
    model = load(path, backend)
    with launched_kernels() as kernels:
        single, batched = model.trace(x[0]), model.trace(x)
        assert_same(model(x[0]), output[0])
        assert_same(model(x[:, 0]), output[:, 0])
    assert single.keys() == batched.keys() == tensors.keys()
    for index, want in tensors.items():
        assert_same(single[index], want[0])
        assert_same(batched[index], want)
    assert f"{backend}.convolution" in kernels
    assert backend != "opencl" or all(kernel.startswith("opencl.") for kernel in kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 21, 256, 2560])
@pytest.mark.parametrize("backend", ["triton", "cuda", pytest.param("opencl", marks=pytest.mark.opencl)])
@pytest.mark.parametrize("name", SMALL + LARGE)
def test_each_tiling_equals_litert_when_launched_and_when_replayed(data, name, backend, batch):
    path = data / "models" / f"{name}.tflite"
    x, tensors, output = expected(path)
    model, first = load(path, backend), np.random.default_rng(batch).integers(0, 3, batch)
    assert {step.backend for step in model.steps(batch)} <= {backend, "triton"}
    for shift in range(3):
        order = (first + shift) % 3
        assert_same(model(x.cuda()[order]), output[order])
    if batch <= 256:
        for index, got in model.trace(x.cuda()[order]).items():
            assert torch.equal(got, torch.from_numpy(tensors[index]).cuda()[order]), f"tensor {index}"


@pytest.mark.parametrize(
    ("name", "backend"), [("vww_float32", "reference"), on_triton("vww_float32"), on_opencl("vww_float32")]
)
def test_a_float_model_is_within_its_tolerance(data, name, backend):
    path = data / "models" / f"{name}.tflite"
    x, _, output = expected(path)
    with launched_kernels() as kernels:
        result = load(path, backend)(x)
    np.testing.assert_allclose(result, output, 0, 1e-4 * np.ptp(output))
    assert {kernel.split(".")[0] for kernel in kernels} == {backend}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, backend) for name in CASES for backend in ("reference", "triton")),
        *((name, "cuda") for name in CASES_WITH_CUDA_KERNELS),
        *map(on_opencl, CASES),
    ],
)
def test_regression_case(data, name, backend):
    arrays, model = np.load(data / "cases" / f"{name}.npz"), load(data / "cases" / f"{name}.tflite", backend)
    results = as_tuple(model(*(torch.from_numpy(arrays[f"in{i}"]) for i in range(len(model.inputs)))))
    assert len(results) + len(model.inputs) == len(arrays)
    for position, got in enumerate(results):
        want = torch.from_numpy(arrays[f"want{position}"])
        torch.testing.assert_close(got, want, **({"rtol": 1e-4, "atol": 1e-5} if got.is_floating_point() else {}))


REPORTS = (
    *("cast_image_to_uint8", "divide_by_zero_float", "dynamic_range_boundaries", "lstm_time_major_activation"),
    *("nan_arg_max", "nan_reduce_max", "opcode_new_field_only", "pad_lowest_then_max_pool"),
)


@pytest.mark.plain_torch("all")  # as is all that CUDA leaves to Triton where it is emulated
@pytest.mark.parametrize("name", REPORTS)
def test_reported_case(data, name, backend):
    path = data / "reports" / f"wrong_{name}.tflite"
    arrays = np.load(path.with_suffix(".npz"))
    for arithmetic, key in ("reference", "want"), ("xnnpack", "xnnpack"):
        if f"{key}0" in arrays:
            model = load(path, backend, arithmetic=arithmetic)
            results = as_tuple(model(*(torch.from_numpy(arrays[f"in{i}"]) for i in range(len(model.inputs)))))
            assert len(results) == sum(name.startswith(key) for name in arrays)
            for position, got in enumerate(results):
                want = torch.from_numpy(arrays[f"{key}{position}"])
                tolerances = {"rtol": 1e-4, "atol": 1e-5} if got.is_floating_point() else {}
                torch.testing.assert_close(got, want, equal_nan=True, **tolerances)
