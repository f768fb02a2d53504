"""Sparse tensors, which are made dense when they are read."""

import math
from typing import Any

import numpy as np

from ..ir.indexing import Shape
from .schema import model_generated as schema

_VECTORS: dict[int, Any] = {1: schema.Int32Vector, 2: schema.Uint16Vector, 3: schema.Uint8Vector}


def stored_places(sparsity: Any, shape: Shape) -> np.ndarray:
    """The flat index of each stored value. A level is an axis, or an axis of a block, and is dense or compressed."""
    order = sparsity.TraversalOrderAsNumpy().tolist()
    blocked = sparsity.BlockMapAsNumpy().tolist() if sparsity.BlockMapLength() else []
    if sorted(order) != list(range(len(shape) + len(blocked))) or len(order) != sparsity.DimMetadataLength():
        raise ValueError("the levels do not fit the shape")
    levels = {axis: sparsity.DimMetadata(position) for position, axis in enumerate(order)}
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for number, axis in enumerate(blocked):
        block = levels[len(shape) + number].DenseSize()
        if block < 1 or axis < 0 or sizes[axis] % block:
            raise ValueError("the blocks do not fit the shape")
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis], strides[axis] = sizes[axis] // block, strides[axis] * block

    places = np.zeros(1, np.int64)
    for axis, level in levels.items():
        if level.Format() == schema.DimensionType.DENSE:
            places = (places[:, None] + np.arange(sizes[axis]) * strides[axis]).ravel()
            continue
        counts = np.diff(_vector(level.ArraySegmentsType(), level.ArraySegments()))
        indices = _vector(level.ArrayIndicesType(), level.ArrayIndices())
        fits = len(counts) == len(places) and counts.sum() == len(indices) and (counts <= sizes[axis]).all()
        if not fits or ((indices < 0) | (indices >= sizes[axis])).any():
            raise ValueError("the indices do not fit the shape")
        places = np.repeat(places, counts) + indices * strides[axis]
    return places


def described(sparsity: Any) -> dict[str, Any]:
    def level(table: Any) -> dict[str, Any]:
        if table.Format() == schema.DimensionType.DENSE:
            return {"format": 0, "dense_size": table.DenseSize()}
        segments = _vector(table.ArraySegmentsType(), table.ArraySegments()).astype(np.int32)
        indices = _vector(table.ArrayIndicesType(), table.ArrayIndices()).astype(np.int32)
        return {"format": 1, "array_segments": segments, "array_indices": indices}

    blocks = {"block_map": sparsity.BlockMapAsNumpy()} if sparsity.BlockMapLength() else {}
    levels = [level(sparsity.DimMetadata(position)) for position in range(sparsity.DimMetadataLength())]
    return {"traversal_order": sparsity.TraversalOrderAsNumpy(), **blocks, "dim_metadata": levels}


def _vector(kind: int, table: Any) -> np.ndarray:
    vector = _VECTORS[kind]()
    vector.Init(table.Bytes, table.Pos)
    return vector.ValuesAsNumpy().astype(np.int64) if vector.ValuesLength() else np.zeros(0, np.int64)
