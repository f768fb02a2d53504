"""Steps that fuse into one kernel, with LiteRT's results as before."""

import math
from unittest import mock

import numpy as np
import pytest

import tflite_gpu_ops as tgo
from tflite_gpu_ops.backends.triton_kernels.heuristics import fused

from .support.backends import HAS_GPU, HOPPER, each_general_backend, load_on_cpu, selectors_for
from .support.generators import Generator
from .support.litert import LiteRT, check_against_litert, random_array
from .support.networks import SAME
from .support.sketch import Sketch, random_network

ON_HOPPER = selectors_for(HOPPER)


def kernels(content, backend, **options):
    names = check_against_litert(content, backend, **options)
    assert all(name.startswith(backend) for name in names)
    return [name.partition(".")[2] for name in names]


@each_general_backend
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("shape", "axes"), [((5, 48), [1]), ((2, 6, 7, 8), [1, 2]), ((3, 40, 4), [1])])
@pytest.mark.parametrize("norm", ["layer_norm", "rms_norm"])
def test_a_norm_is_one_step(norm, shape, axes, dtype, backend):
    s = Sketch(0, dtype)
    x = s.input(shape)
    assert kernels(s.finish(getattr(s, norm)(s.binary("ADD", x, s.input(shape)), axes)), backend) == ["fused_rows"]


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize(("dtype", "width"), [("float32", 48), ("int8", 192)])
def test_many_short_rows_are_held_in_pieces(dtype, width, backend):
    s, shape = Sketch(0, dtype), (20_001 if HAS_GPU else 67, width)
    total = s.binary("ADD", s.input(shape), s.input(shape))
    with mock.patch.object(fused, "PiecePrinter", wraps=fused.PiecePrinter) as printer:
        assert kernels(s.finish(total, s.layer_norm(total, [1])), backend, samples=1) == ["fused_rows"]
    assert printer.called


@each_general_backend
def test_a_group_norm_is_one_step_though_it_reshapes(backend):
    s = Sketch(0, "float32")
    groups = s.layer_norm(s.reshape(s.input((2, 5, 6, 12)), (2, 30, 3, 4)), [1, 3])
    y = s.binary("MUL", s.reshape(groups, (2, 5, 6, 12)), s.weights((12,)))
    assert kernels(s.finish(y), backend) == ["fused_rows"]


@each_general_backend
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_diamond_of_slices_and_transposes_is_one_step(dtype, backend):
    s = Sketch(0, dtype)
    both = s.transpose(s.binary("ADD", s.input((6, 5, 8)), s.weights((8,))), [2, 0, 1])
    value, gate = s.slice(both, 0, 0, 4), s.slice(both, 0, 4, 4)
    y = s.transpose(s.binary("MUL", value, s.unary("LOGISTIC", gate)), [1, 2, 0])
    assert kernels(s.finish(y), backend) == ["fused_pointwise"]


@each_general_backend
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_one_kernel_stores_several_results(dtype, backend):
    s = Sketch(0, dtype)
    total = s.binary("ADD", s.input((4, 6, 8)), s.input((4, 6, 8)))
    mean = s.reduce("MEAN", total, [2])
    content = s.finish(total, mean, s.transpose(s.binary("SUB", total, mean), [2, 0, 1]))
    assert kernels(content, backend) == ["fused_rows"]


@each_general_backend
def test_regions_stay_apart_around_a_step_that_lies_between_them(backend):
    s = Sketch(0, "float32")
    first = s.unary("TANH", s.input((1, 4, 4, 8)))
    y = s.binary("MUL", s.reduce("MEAN", s.binary("SUB", s.convolution(first, 8, 3), first), [3]), first)
    assert [name.partition("_")[0] for name in kernels(s.finish(y), backend)] == ["tanh", "convolution", "fused"]


HOSTS = {
    "convolution": lambda s, x: s.convolution(x, 12, 3),
    "depthwise": lambda s, x: s.depthwise(x),
    "pool": lambda s, x: s.operator_on("MAX_POOL_2D", [x], filterHeight=2, filterWidth=3, **SAME),
    "softmax": lambda s, x: s.unary("SOFTMAX", x, beta=1.0),
    "matmul": lambda s, x: s.matmul(x, s.input((1, 5, 12, 12))),
}


@each_general_backend
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("host", HOSTS)
def test_a_pointwise_region_is_the_tail_of_a_library_kernel(host, dtype, backend):
    s = Sketch(0, dtype)
    y = s.binary("PRELU", HOSTS[host](s, s.input((1, 5, 6, 12))), s.weights((1, 1, 12)))
    y = s.binary("MUL", s.binary("SUB", y, s.transpose(s.input((1, 6, 5, 1)), [0, 2, 1, 3])), s.unary("TANH", y))
    (kernel,) = kernels(s.finish(y), backend)
    assert host in kernel or (host, kernel) == ("depthwise", "convolution")


@each_general_backend
def test_a_tail_follows_a_residual_and_may_change_the_dtype(backend):
    s = Sketch(0, "int8")
    x = s.input((1, 5, 6, 8))
    y = s.binary("MUL", s.binary("ADD", s.convolution(x, 8, 1), x), s.weights((8,)))
    content = s.done(s.inputs, s.operator("DEQUANTIZE", [y], s.tensor([], "float32")))
    (kernel,) = kernels(content, backend, tolerance=0)
    assert kernel.startswith("convolution")


def test_8_bit_silu_is_a_table_in_the_cuda_kernel():
    s = Sketch(0, "int8")
    assert kernels(s.finish(s.silu(s.convolution(s.input((1, 5, 6, 8)), 16, 3))), "cuda") == ["convolution"]


def test_a_tail_does_not_cost_a_layer_its_cuda_kernel():
    s = Sketch(0, "int8")
    y = s.binary("PRELU", s.convolution(s.input((1, 5, 6, 8)), 16, 3), s.weights((1, 6, 16)))
    assert [step.backend for step in load_on_cpu(s.finish(y), ON_HOPPER).steps()] == ["cuda", "triton"]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_split_and_a_concatenation_around_residuals(dtype):
    """As in YOLOv8. Both halves and both sums go straight into the concatenation, and on to their other readers."""
    s = Sketch(0, dtype)
    y = s.c2f(s.input((1, 6, 5, 8)), 16, repeats=2)
    names = kernels(s.finish(y), "triton")
    assert len([name for name in names if "convolution" in name]) == 6
    assert len(names) <= 9


@each_general_backend
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_attention_has_no_copies(dtype, backend):
    s = Sketch(0, dtype)
    tokens = s.reshape(s.input((2, 19, 3 * 3 * 20)), (2, 19, 3, 3, 20))
    q, k, v = (s.transpose(s.reshape(s.slice(tokens, 2, n, 1), (2, 19, 3, 20)), [0, 2, 1, 3]) for n in range(3))
    mixed = s.matmul(s.unary("SOFTMAX", s.matmul(q, s.transpose(k, [0, 1, 3, 2])), beta=1.0), v)
    names = kernels(s.finish(s.reshape(s.transpose(mixed, [0, 2, 1, 3]), (2, 19, 60))), backend)
    assert [name for name in names if "softmax" not in name] == (
        ["attention"] if backend == "triton" else ["matmul"] * 2
    )


@each_general_backend
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("left", "right"), [((70, 150), (150, 33)), ((2, 1, 5, 7), (3, 7, 1)), ((4, 1, 9), (9, 40))])
def test_matrix_products_of_odd_sizes(left, right, dtype, backend):
    s = Sketch(1, dtype)
    assert "matmul" in kernels(s.finish(s.matmul(s.input(left), s.input(right))), backend)


@pytest.mark.parametrize(
    ("backend", "seeds"),
    [
        *(("reference", range(first, first + 50)) for first in range(0, 200, 50)),
        *(("triton", range(first, first + 10)) for first in range(0, 40 if HAS_GPU else 20, 10)),
        pytest.param("opencl", range(6 if HAS_GPU else 4), marks=pytest.mark.opencl),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_random_networks_keep_their_integers(dtype, seeds, backend):
    steps = operators = 0
    for seed in seeds:
        s = random_network(seed, dtype)
        oracle = LiteRT(s.content(), keeps_tensors=True)  # or it may overwrite a tensor that a reshape shares
        steps += len(kernels(s.content(), backend, samples=2, oracle=oracle))
        operators += len(s.subgraph.operators)
    assert steps < operators / 2


def test_every_operator_is_named_once():
    for seed in range(30):
        s = random_network(seed, "int32")
        named = [name for step in tgo.load(s.content()).steps() for name in step.operators]
        assert named.count("ADD") == s.names.count("ADD")


def generated_sources(content, batch):
    program = tgo.runtime.model.runner_of(load_on_cpu(content, {"triton": ON_HOPPER["triton"]})).declared_program
    return [each.source for kernel in program.kernels(batch).values() for each in kernel.specs]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_models_numbers_are_not_in_the_source_and_each_kernel_waits_for_its_input(dtype):
    def sources(scale, zero_point):
        g = Generator(0, dtype)
        quantization = () if g.is_float else (scale, zero_point)
        x, other = (g.tensor((1, 48, 48, 8), dtype, *quantization) for _ in range(2))
        factor = g.constant(np.array(scale * 100, dtype), *quantization)
        y = g.operator("MUL", [g.operator("MUL", [x, other], g.like(x)), factor], g.like(x))
        return generated_sources(g.done([x, other], g.operator("MEAN", [y, g.integers(1, 2)], g.like(x))), 1)

    assert sources(0.03, 3) == sources(0.041, -9)
    for source in sources(0.03, 3):
        assert 0 < source.index("wait_for_input") < source.index("tl.load")


@pytest.mark.parametrize("selectors", [{}, ON_HOPPER], ids=["reference", "hopper"])
@pytest.mark.parametrize(("name", "most"), [("conformer_float32", 55), ("style_transfer_int8", 110)])
def test_real_models_have_few_steps(data, name, most, selectors):
    assert len(load_on_cpu(data / "models" / f"{name}.tflite", selectors).steps(256)) <= most


def test_a_long_chain_is_cut_into_kernels_of_a_bounded_size():
    s = Sketch(0, "int32")
    y = s.input((5, 7))
    for _ in range(150):
        y = s.binary("MAXIMUM", s.binary("SUB", y, s.input((7,))), s.weights((5, 1)))
    inputs = [random_array(s.rng, (2, *s.shapes[x]), "int32") for x in s.inputs]
    assert math.ceil(300 / 16) <= len(kernels(s.finish(y), "reference", inputs=inputs)) <= 30
