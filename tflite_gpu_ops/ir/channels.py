"""Steps and epilogues as seen along the last axis, for passes that change a tensor's channels."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from .epilogue import Epilogue
from .graph import Node
from .hinge import Hinge
from .indexing import merged_axes
from .operations import Copy
from .rounding import ShiftedProduct


def channel_slice(node: Node) -> int | None:
    """The first channel, if the node only takes a run of each pixel's."""
    op = node.operation
    if not (isinstance(op, Copy) and node.output.shape and node.output.operand.size):
        return None
    x, y = node.inputs[0], node.output
    if not x.shape or x.shape[:-1] != y.shape[:-1] or op.offset + y.shape[-1] > x.shape[-1]:
        return None
    wanted = (y.operand.size // y.shape[-1], x.shape[-1]), (y.shape[-1], 1)
    return op.offset if merged_axes(zip(op.shape, op.strides, strict=True)) == merged_axes(wanted) else None


def joined_epilogue(epilogues: Sequence[Epilogue], counts: Sequence[int]) -> Epilogue | None:
    """For the channels of one after another, if they differ only in their biases and the arrays of their roundings."""
    first, roundings = epilogues[0], [each.rounding for each in epilogues]
    for each in epilogues:
        if replace(each, bias=None, rounding=None, zero_point=0, clamp=None).has_stages or np.ndim(each.zero_point):
            return None
        if (each.dtype, each.zero_point, each.bounds) != (first.dtype, first.zero_point, first.bounds):
            return None
    if not (rounding := first.rounding) or len(set(map(type, roundings))) > 1:
        return None

    def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.broadcast_to(array, count) for array, count in zip(arrays, counts, strict=True)])

    if not isinstance(rounding, ShiftedProduct):
        names = [field.name for field in fields(rounding)]
        rounding = type(rounding)(*(joined([getattr(each, name) for each in roundings]) for name in names))
    elif len(set(roundings)) > 1:
        return None
    biases = [np.zeros(1, np.int32) if each.bias is None else each.bias for each in epilogues]
    return replace(first, bias=joined(biases), rounding=rounding)


def padded_epilogue(epilogue: Epilogue, spare: int) -> Epilogue:
    """The spare channels are like the last, so that what is proved for it holds for them."""

    def padded(x: Any) -> Any:
        return np.pad(x, (0, spare), "edge") if np.size(x) > 1 else x

    def by_fields(record: Any) -> Any:
        return replace(record, **{field.name: padded(getattr(record, field.name)) for field in fields(record)})

    return replace(
        epilogue,
        bias=padded(epilogue.bias),
        rounding=epilogue.rounding and by_fields(epilogue.rounding),
        zero_point=padded(epilogue.zero_point),
        activation=by_fields(epilogue.activation) if isinstance(epilogue.activation, Hinge) else epilogue.activation,
        hinge=epilogue.hinge and by_fields(epilogue.hinge),
    )
