"""Packed and blockwise weights, as ai-edge-quantizer writes them."""

import ml_dtypes
import numpy as np
from ai_edge_litert import schema_py_generated as schema


def packed(g, shape, bits, scales=None, zero_points=0):
    """Random codes that take every value."""
    codes = g.rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, np.int8)
    index = g.constant(codes, scales, zero_points)
    if bits < 8:
        count = 8 // bits
        fields = np.pad(codes.ravel().view(np.uint8) & (2**bits - 1), (0, -codes.size % count)).reshape(-1, count)
        g.model.buffers[-1].data = (fields << np.arange(0, 8, bits)).sum(1).astype(np.uint8)
        g.subgraph.tensors[index].type = getattr(schema.TensorType, f"INT{bits}")
    return index, codes


def by_channel(g, shape, bits, zero_points=0):
    """The tensor and its real values."""
    scales = g.rng.uniform(0.01, 0.03, shape[0]).astype(np.float32)
    index, codes = packed(g, shape, bits, scales, zero_points)
    return index, ((codes.T - np.float32(zero_points)) * scales).T


def blockwise(g, shape, bits, size, scale_type=ml_dtypes.bfloat16, has_shape=False, has_zero_points=False):
    """The tensor and its real values. The quantizer rounds scales to bfloat16, and stores them as float16."""
    index, codes = packed(g, shape, bits)
    scales = g.rng.uniform(0.01, 0.03, (*shape[:-1], shape[-1] // size))
    scales = scales.astype(scale_type).astype("float32" if scale_type == "float32" else "float16")
    zero_points = g.rng.integers(-2, 2, scales.shape, np.int8) if has_zero_points else np.zeros(scales.shape, np.int8)
    details = schema.BlockwiseQuantizationT(g.constant(scales), -1, size)
    if has_zero_points:
        details.zeroPoints = g.constant(zero_points)
    details.blockShape = [1] * (len(shape) - 1) + [size] if has_shape else None
    kind = schema.QuantizationDetails.BlockwiseQuantization
    g.subgraph.tensors[index].quantization = schema.QuantizationParametersT(detailsType=kind, details=details)
    return index, (codes.astype(np.float32) - zero_points.repeat(size, -1)) * scales.repeat(size, -1)


def dynamic_layer(s, x, units):
    *rows, depth = s.shapes[x]
    weights = s.constant(s.rng.integers(-127, 128, (units, depth), np.int8), s.rng.uniform(0.01, 0.03, units))
    inputs = [x, weights, s.weights((units,))]
    return s.operator_on("FULLY_CONNECTED", inputs, (*rows, units), keepNumDims=True)
