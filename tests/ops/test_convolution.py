import pytest
import torch
from tflite_writer import ModelWriter
from torch.nn import functional

from tflite_gpu_ops.nn import Conv2d
from tflite_gpu_ops.ops import bmm, conv2d
from tflite_gpu_ops.selectors import GpuInfo, Hints

from ..support.litert import LiteRT
from ..support.operators import ACTIVATIONS, FLOATS, SPECIAL_VALUES, assert_close, exactly, random, scattered

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# The algorithm, the kernel that it gives, the shapes of x and the weights, and the other arguments.
CASES = [
    ("generic", "convolution", (2, 3, 11, 9), (10, 3, 3, 3), {"stride": 2, "padding": 1}),
    ("generic", "convolution", (1, 64, 6, 7), (24, 64, 3, 3), {"padding": (2, 0), "dilation": (2, 1)}),
    ("generic", "convolution", (2, 15, 7, 8), (9, 5, 2, 4), {"groups": 3, "padding": "same"}),
    ("generic", "convolution", (3, 24, 5, 5), (70, 24, 1, 1), {}),
    ("generic", "depthwise", (2, 12, 9, 10), (12, 1, 3, 3), {"groups": 12, "padding": 1}),
    ("auto", "depthwise", (1, 5, 12, 9), (10, 1, 3, 2), {"groups": 5, "stride": (2, 1), "dilation": 2}),
    ("constants", "convolution_constants", (2, 3, 11, 9), (7, 3, 3, 3), {"stride": (1, 2), "padding": 2}),
    ("constants", "convolution_constants", (1, 13, 6, 6), (32, 13, 1, 3), {"dilation": 2, "padding": "valid"}),
    ("simd", "convolution_simd", (2, 37, 5, 7), (65, 37, 1, 1), {}),
    ("winograd", "convolution_winograd", (2, 5, 9, 6), (3, 5, 3, 3), {"padding": 1}),
    ("winograd", "convolution_winograd", (1, 16, 6, 10), (16, 16, 3, 3), {"padding": (0, 3)}),
    ("auto", "depthwise", (2, 20, 6, 7), (15, 4, 3, 3), {"groups": 5, "padding": 1}),
]
ONE_OF_EACH = [CASES[index] for index in (0, 4, 6, 8, 9, 11)]
NAMES = "algorithm", "kernel", "shape", "weight_shape", "options"


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def operands(shape, weight_shape, dtype=torch.float32):
    weight = random(*weight_shape, dtype=dtype)
    return random(*shape, dtype=dtype), weight / weight[0].numel() ** 0.5, random(weight_shape[0], dtype=dtype)


def check(run, kernel, algorithm, arguments, options, activation=None, choice=None):
    on_opencl = "convolution" if kernel == "depthwise" and arguments[1].shape[1] > 1 else None  # narrow groups
    settings = {"algorithm": algorithm, "activation": activation, "choice": choice, "on_opencl": on_opencl}
    got = run(kernel, conv2d, *arguments, **options, **settings)
    want = exactly(functional.conv2d, *arguments, **options)
    noise = 3e-6 if activation is None and "winograd" not in (kernel or "") else 2e-5
    assert_close(got, ACTIVATIONS[activation](want), arguments[0].dtype, noise)
    return got


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(NAMES, CASES)
def test_each_algorithm(algorithm, kernel, shape, weight_shape, options, dtype, run):
    x, weight, bias = operands(shape, weight_shape, dtype)
    check(run, kernel, algorithm, (channels_last(x), channels_last(weight), bias), options)


@pytest.mark.parametrize(NAMES, ONE_OF_EACH)
def test_any_layout_of_the_weights_and_of_x(algorithm, kernel, shape, weight_shape, options, run):
    x, weight, _ = operands(shape, weight_shape)
    hwio = weight.permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1)
    for arguments in (x, weight), (scattered(x), scattered(weight)), (channels_last(x), hwio), (x[0], weight):
        check(run, kernel, algorithm, arguments, options)


@pytest.mark.parametrize("x_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last])
def test_the_result_has_torchs_memory_format(x_format, weight_format, run):
    x, weight, _ = operands((2, 4, 5, 6), (3, 4, 3, 3))
    x, weight = x.contiguous(memory_format=x_format), weight.contiguous(memory_format=weight_format)
    assert check(run, "convolution", "generic", (x, weight), {}).stride() == functional.conv2d(x, weight).stride()


@pytest.mark.parametrize("activation", [None, "relu6", "sigmoid"])
@pytest.mark.parametrize(NAMES, ONE_OF_EACH)
def test_special_values_reach_only_their_windows(algorithm, kernel, shape, weight_shape, options, activation, run):
    x, weight, bias = operands(shape, weight_shape)
    x[0, 0, 0, 0], x[0, 1, -1, -1], x[0, -1, 4, 2] = SPECIAL_VALUES
    check(run, kernel, algorithm, (x, weight, bias), options, activation)


@pytest.mark.parametrize(
    ("image", "kernel", "stride", "dilation"),
    [((8, 7), (3, 3), (2, 2), (1, 1)), ((9, 8), (2, 1), (3, 4), (1, 1)), ((2, 6), (5, 2), (2, 1), (1, 3))],
)
def test_same_padding_with_a_stride_equals_litert(image, kernel, stride, dilation, run_once):
    x, weight, bias = operands((1, 3, *image), (4, 3, *kernel))
    pixels, filters = (each.cpu().permute(0, 2, 3, 1).contiguous().numpy() for each in (x, weight))
    writer = ModelWriter()
    inputs = [writer.tensor(pixels.shape, "float32"), writer.constant(filters), writer.constant(bias.cpu().numpy())]
    options = dict(zip(("strideH", "strideW", "dilationHFactor", "dilationWFactor"), stride + dilation, strict=True))
    result = writer.operator("CONV_2D", inputs, writer.tensor((1, 1, 1, 4), "float32"), padding="SAME", **options)
    writer.connect(inputs[:1], [result])
    want = torch.from_numpy(LiteRT(writer.content()).run([pixels[None]])[0][0]).permute(0, 3, 1, 2).double()
    assert_close(run_once("convolution", conv2d, x, weight, bias, stride, "same", dilation, algorithm="generic"), want)
    assert_close(Conv2d(weight, bias, stride, "same", dilation)(x), want)


def test_an_empty_batch(run):
    check(run, None, "auto", operands((0, 3, 5, 5), (4, 3, 3, 3)), {})


@pytest.mark.parametrize(
    ("algorithm", "weight_shape", "options"),
    [
        ("winograd", (4, 4, 3, 3), {"stride": 2}),
        ("winograd", (4, 4, 3, 3), {"dilation": 2}),
        ("winograd", (4, 2, 3, 3), {"groups": 2}),
        ("winograd", (4, 4, 3, 1), {}),
        ("simd", (4, 4, 3, 3), {}),
        ("simd", (4, 4, 1, 1), {"padding": 1}),
        ("constants", (4, 1, 3, 3), {"groups": 4}),
        ("constants", (33, 4, 1, 1), {}),
        ("fastest", (4, 4, 1, 1), {}),
    ],
)
def test_an_algorithm_that_cannot_serve_raises(algorithm, weight_shape, options):
    with pytest.raises(ValueError, match=algorithm):
        conv2d(*operands((1, 4, 8, 8), weight_shape), **options, algorithm=algorithm)


@pytest.mark.parametrize(
    ("gpu", "hints", "kernel", "shape", "weight_shape"),
    [
        ({"name": "Adreno 640"}, None, "convolution_constants", (1, 3, 8, 8), (8, 3, 3, 3)),
        ({"name": "Mali-G78"}, None, "convolution", (1, 3, 8, 8), (8, 3, 3, 3)),
        ({"name": "AMD Radeon"}, None, "convolution_winograd", (1, 64, 18, 34), (32, 64, 3, 3)),
        ({"name": "AMD Radeon"}, Hints(no_winograd=True), "convolution", (1, 64, 18, 34), (32, 64, 3, 3)),
        (
            {"name": "Apple A15", "api": "metal", "metal_version": "3"},
            None,
            "convolution_simd",
            (1, 16, 16, 20),
            (64, 16, 1, 1),
        ),
        (
            {"name": "Apple A14", "api": "metal", "metal_version": "3"},
            None,
            "convolution",
            (1, 16, 16, 20),
            (64, 16, 1, 1),
        ),
    ],
)
def test_a_described_gpu_gets_the_vendors_choice(gpu, hints, kernel, shape, weight_shape, triton):
    choice = {"gpu_info": GpuInfo(**gpu), "hints": hints}
    check(triton, kernel, "auto", operands(shape, weight_shape), {}, choice=choice)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("view", [torch.clone, scattered, lambda x: x.mT.contiguous().mT, lambda x: x[:1].expand_as(x)])
@pytest.mark.parametrize("sizes", [(3, 70, 33, 21), (2, 1, 64, 16)])
def test_bmm(sizes, view, dtype, run):
    count, m, k, n = sizes
    a, b = view(random(count, m, k, dtype=dtype)), view(random(count, k, n, dtype=dtype))
    a[-1, -1, -1], b[-1, 0, 0] = torch.inf, torch.nan
    assert_close(run("convolution_simd", bmm, a, b, on_opencl="convolution"), exactly(torch.bmm, a, b), dtype)


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 3, 0, 4), (2, 3, 4, 0), (1, 1, 1, 1), (2, 3, 1, 4)])
def test_bmm_of_tiny_and_empty_matrices(sizes, run):
    count, m, k, n = sizes
    a, b = random(count, m, k), random(count, k, n)
    got = run("convolution_simd" if count * m * n else None, bmm, a, b, on_opencl="convolution")
    assert_close(got, exactly(torch.bmm, a, b))
