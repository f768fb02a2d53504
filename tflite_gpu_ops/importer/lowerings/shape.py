"""RESHAPE."""

import math

from ...operations import View
from ..builder import Builder, lowers, require
from ..reader import PLAIN_TYPES


@lowers("RESHAPE", "ReshapeOptions", [(name, name) for name in PLAIN_TYPES])
def reshape(b: Builder) -> None:
    x, target = b.input(0), _target(b)
    b.limits.check("rank", len(target), "the rank of the result")
    size, known = x.operand.size, math.prod(axis for axis in target if axis != -1)
    if known == 0:  # empty axes are left out on both sides when -1 is worked out
        size, known = math.prod(filter(None, x.shape)), -math.prod(filter(None, target))
    shape = tuple(size // known if axis == -1 else axis for axis in target)
    fits = target.count(-1) <= 1 and min(shape, default=0) >= 0 and math.prod(shape) == x.operand.size
    require(fits, f"the shape {list(x.shape)} cannot become {target}")
    b.emit(View(), [x], shape)


def _target(b: Builder) -> list[int]:
    if b.has(1) and b.tensor(1).type == "int32" and len(b.tensor(1).shape) == 1:
        return b.constant(1, "a shape").tolist()
    target = b.options["NewShapeAsNumpy"].tolist() if b.options["NewShapeLength"] else []
    return [] if target == [0] else target  # old converters wrote a scalar as [0]
