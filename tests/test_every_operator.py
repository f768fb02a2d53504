"""Every operator, with seeded options, against each runtime. A sample of a batch equals a run of its own."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.importer.table import LOWERINGS
from tflite_gpu_ops.quantization.profiles import PROFILES

from .support.backends import HAS_GPU, assert_ran_on, launched_kernels, load
from .support.cases import CASES
from .support.generators import Generator
from .support.litert import as_tuple, assert_same, random_array, run_alone
from .support.plain_torch import BACKENDS, LISTED, generated, listed_share, share_of

each_case = pytest.mark.parametrize("key", CASES, ids="-".join)


def check(key, seed, arithmetic, backend):
    """Gives whether the profile kept its promise, rather than warning and taking the reference arithmetic."""
    g, content = generated(key, seed)
    with warnings.catch_warnings(record=True) as caught, launched_kernels() as kernels:
        warnings.simplefilter("always")
        model = load(content, backend, arithmetic=arithmetic)
        calls = [g.adjust(*(random_array(g.rng, (3, *x.shape), x.dtype) for x in model.inputs)) for _ in range(g.calls)]
        results = [as_tuple(model(*map(torch.from_numpy, inputs))) for inputs in calls]
    if backend != "reference":
        assert_ran_on(backend, kernels, listed_share(key, backend))
    gave_way = any("reference arithmetic" in str(warning.message) for warning in caught)
    expected = run_alone(g.runs_on or ("reference" if gave_way else arithmetic), content, calls)
    for got, want in zip(results, expected, strict=True):
        for pair in zip(got, want, strict=True):
            assert_same(*pair, g.tolerance)
    if HAS_GPU and g.calls == 1:  # the second call is a replay
        for pair in zip(as_tuple(model(*map(torch.from_numpy, calls[0]))), expected[0], strict=True):
            assert_same(*pair, g.tolerance)
    return not gave_way


def test_every_operator_has_a_case():
    covered = {operator for operator, _, _ in CASES}
    assert {name.removeprefix("custom operator ").strip("'") for name in LOWERINGS if "test" not in name} == covered


@each_case
def test_reference_arithmetic(key):
    assert all(check(key, seed, "reference", "reference") for seed in range(6))


@each_case
@pytest.mark.parametrize("arithmetic", ["xnnpack", "micro"])
def test_other_arithmetic(arithmetic, key):
    is_missing = arithmetic == "micro" and not PROFILES["micro"].takes(key[0], ())  # then it only has to give way
    promised = [check(key, seed, arithmetic, "reference") for seed in range(1 if is_missing else 3)]
    if key[0] in CORE and key[1] == "int8" and "int4" not in key[2]:
        assert any(promised)


CORE = {
    *("ADD", "AVERAGE_POOL_2D", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "ELU", "FULLY_CONNECTED", "HARD_SWISH"),
    *("LEAKY_RELU", "LOGISTIC", "MAX_POOL_2D", "MEAN", "MUL", "QUANTIZE", "RELU6", "RESIZE_BILINEAR", "SOFTMAX", "SUB"),
    *("SUM", "SVDF", "TANH", "TRANSPOSE_CONV", "UNIDIRECTIONAL_SEQUENCE_LSTM"),
}


def with_kernels(backend):
    return [key for key in CASES if listed_share(key, backend) != "all"]


@pytest.mark.parametrize("key", with_kernels("triton"), ids="-".join)
def test_on_triton(key):
    check(key, 0, "reference", "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("key", [key for key in CASES if listed_share(key, "triton") == "all"], ids="-".join)
def test_as_plain_torch_on_a_gpu(key):
    check(key, 0, "reference", "triton")


@pytest.mark.opencl
@pytest.mark.parametrize("key", with_kernels("opencl"), ids="-".join)
def test_on_opencl(key):
    for arithmetic in ("reference", "xnnpack", "micro") if key[0] in CORE and key[1] == "int8" else ("reference",):
        check(key, 0, arithmetic, "opencl")


@pytest.mark.opencl
@pytest.mark.filterwarnings("ignore:.*reference arithmetic")
def test_the_list_of_plain_torch_cases_holds_no_more_than_it_must():
    found = {}
    for key in LISTED:
        _, content = generated(key, 0)
        found[key] = {backend: share_of(load(content, backend)) for backend in BACKENDS}
    assert found == LISTED, "to shrink it: PYTHONPATH=.:examples python -m tests.support.plain_torch"


@pytest.mark.parametrize(
    "key",
    [key for key in with_kernels("triton") if key[0] in CORE and key[1] in ("int8", "uint8") and "LSTM" not in key[0]]
    + [("QUANTIZE", "float32", "quantization")],
    ids="-".join,
)
def test_xnnpack_arithmetic_on_triton(key):
    for seed in range(1 if key in LISTED else 2):  # the list speaks of the first seed
        check(key, seed, "xnnpack", "triton")


ON_CUDA = [
    *((name, dtype, "plain") for name in ("CONV_2D", "FULLY_CONNECTED") for dtype in ("int8", "uint8")),
    *((name, "int8", "int4_weights") for name in ("CONV_2D", "FULLY_CONNECTED")),
    ("TRANSPOSE_CONV", "int8", "narrow_bias"),
    ("TRANSPOSE_CONV", "uint8", "transposed"),
]


@pytest.mark.parametrize("key", ON_CUDA, ids="-".join)
@pytest.mark.parametrize("arithmetic", ["reference", "xnnpack"])
def test_on_cuda(arithmetic, key):
    for seed in range(2):
        check(key, seed, arithmetic, "cuda")


def test_an_operator_without_a_promise_warns_once():
    g = Generator(0, "uint8")
    content = CASES["CONV_2D", "uint8", "plain"](g, "CONV_2D")
    with pytest.warns(UserWarning, match="CONV_2D.*'micro'.*reference arithmetic") as caught:
        model = tgo.load(content, arithmetic="micro")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(torch.zeros(model.inputs[0].shape, dtype=torch.uint8))
    assert len(caught) == 1


def test_the_table_in_the_docs_is_current():
    root = Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    table = subprocess.check_output(
        [sys.executable, root / "docs" / "make_support_table.py"], env=environment, text=True
    )
    assert (root / "docs" / "support.md").read_text(encoding="utf-8").endswith(table)
