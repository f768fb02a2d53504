"""The CUDA kernel for functions of one byte and its channel."""

from dataclasses import replace

import pytest

from tflite_gpu_ops.backends.cuda import lookup

from .support.litert import check_against_litert, runtime_for, with_shapes
from .support.one_launch import load_as_on_hopper
from .support.sketch import Sketch


def requantized(s, x):
    return s.operator_on("QUANTIZE", [x], result=s.activation([], 0.03))


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setattr(lookup, "pays", lambda *_: True)


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(("dtype", "channels"), [("int8", 4), ("uint8", 24), ("int8", 7), ("int8", 320)])
def test_a_batch_norm(dtype, channels):
    s = Sketch(0, dtype)
    y = s.batch_norm(s.input((1, 14, 10, channels)))
    assert check_against_litert(s.finish(s.silu(y) if channels == 7 else y), "cuda") == ["cuda.lookup"]


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(
    ("dtype", "arithmetic", "name", "order"),
    [("int8", "reference", "ADD", 1), ("uint8", "xnnpack", "SUB", -1)],
)
def test_a_residual(dtype, arithmetic, name, order):
    s = Sketch(1, dtype)
    terms = s.batch_norm(s.input((1, 9, 10, 12))), s.input((1, 9, 10, 12))
    content = with_shapes(s.finish(s.binary(name, *terms[::order])))
    oracle = runtime_for(arithmetic, content)
    assert check_against_litert(content, "cuda", oracle=oracle, arithmetic=arithmetic) == ["cuda.lookup"]


@pytest.mark.usefixtures("forced")
def test_from_slices_into_a_concatenation():
    s = Sketch(0, "int8")
    first = s.batch_norm(s.slice(s.input((1, 9, 10, 32)), 3, 8, 20))
    second = requantized(s, s.input((1, 9, 10, 16)))
    assert check_against_litert(s.finish(s.concatenate([first, second], 3)), "cuda") == ["cuda.lookup"] * 2


@pytest.mark.parametrize("layers", [0, 1])
def test_neighbouring_parts_of_a_concatenation_are_one_step(layers):
    s = Sketch(0, "int8")
    x, other = s.input((1, 13, 11, 40)), s.input((1, 13, 11, 16))
    parts = [other, requantized(s, x), requantized(s, s.slice(x, 3, 8, 12))]
    content = s.finish(s.concatenate(parts + [s.convolution(other, 8, 1) for _ in range(layers)], 3))
    assert check_against_litert(content, "cuda") == ["cuda.convolution"] * layers + ["cuda.lookup"]


@pytest.mark.parametrize("adds", [False, True])
def test_a_batch_norm_takes_in_its_concatenation(adds):
    s = Sketch(1, "int8")
    x = s.input((1, 13, 11, 40))
    y = s.batch_norm(s.concatenate([s.convolution(x, 24, 1), requantized(s, x)], 3))
    content = s.finish(s.binary("ADD", y, s.input((1, 13, 11, 64))) if adds else y)
    assert check_against_litert(content, "cuda") == ["cuda.convolution", "cuda.lookup"]


@pytest.mark.usefixtures("forced")
def test_a_warp_takes_several_turns(monkeypatch):
    spec = lookup.region_spec
    monkeypatch.setattr(lookup, "region_spec", lambda *args: spec(*args[:2], replace(args[2], processors=3)))
    s = Sketch(0, "int8")
    assert check_against_litert(s.finish(s.batch_norm(s.input((1, 50, 70, 24)))), "cuda") == ["cuda.lookup"]


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(
    "make",
    [
        lambda s, x: s.binary("MUL", x, s.weights((6, 1))),
        lambda s, x: s.binary("MUL", x, s.input((1, 1, 1, 16))),
        lambda s, x: s.binary("ADD", s.batch_norm(x), s.input((1, 1, 1, 16))),
        lambda s, x: s.batch_norm(s.slice(x, 3, 2, 8)),
        lambda s, x: s.batch_norm(s.slice(x, 2, 1, 3)),
        lambda s, x: s.batch_norm(s.pad("PAD", x, [[0, 0], [0, 0], [0, 0], [0, 4]])),
    ],
)
def test_other_regions_are_declined(make):
    s = Sketch(0, "int8")
    model = load_as_on_hopper(s.finish(make(s, s.input((1, 60, 6, 16)))))
    assert "lookup" not in [step.kernel for step in model.steps(4096)]


def test_a_small_batch_does_not_pay_for_the_tables():
    s = Sketch(0, "int8")
    model = load_as_on_hopper(s.finish(s.batch_norm(s.input((1, 56, 56, 24)))))
    assert [model.steps(batch)[0].backend for batch in (1, 256)] == ["triton", "cuda"]
