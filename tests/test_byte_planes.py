"""Products of 16-bit integers as 8-bit ones."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import TensorType

from .support.backends import each_general_backend
from .support.generators import Generator
from .support.litert import check_against_litert


@each_general_backend
@pytest.mark.parametrize(("are_stored", "bias_type"), [(True, "int64"), (False, "int32")])
def test_sums_past_32_bits(are_stored, bias_type, backend):
    """They wrap beside an int32 bias."""
    g, shape = Generator(0, "int16"), (3, 3, 3, 80)
    x, y = g.tensor((1, 3, 3, 80), "int16", 1.0), g.tensor([], "int16", 2.0**17)
    codes = g.rng.integers(110, 128, shape, "i1")
    weights = g.constant(codes, 1.0) if are_stored else g.tensor(shape, "int8", 1.0)
    options = {"padding": "SAME", "strideH": 1, "strideW": 1}
    options["quantizedBiasType"] = getattr(TensorType, bias_type.upper())
    g.operator("CONV_2D", [x, weights, g.constant(np.array([7, -(2**30), 0], bias_type), 1.0)], y, **options)
    ends = np.int16([32767, -32768, 30000]).reshape(3, 1, 1, 1, 1) ^ g.rng.integers(0, 256, (3, 1, 3, 3, 80), "i2")
    inputs = [ends] if are_stored else [ends, np.stack([codes, -codes, codes])]
    kernels = check_against_litert(g.done([x, weights][: len(inputs)], y), backend, inputs)
    kernel = "int16_convolution" if are_stored and backend == "triton" else "byte_planes"
    assert (f"{backend}.{kernel}" in kernels) == (backend != "reference")


@each_general_backend
def test_a_tensor_times_its_own_transpose_is_split_once(backend):
    g = Generator(0, "int16")
    x, y = g.tensor((2, 5, 40), "int16", 2.0**-12), g.tensor([], "int16", 2.0**-5)
    kernels = check_against_litert(g.done([x], g.operator("BATCH_MATMUL", [x, x], y, adjY=True)), backend)
    assert kernels.count(f"{backend}.byte_planes") == (backend != "reference")
