"""A fault in any turn is one of the whole loop."""

import numpy as np

from ...builder import Builder, literal, loaded
from ...context import Fault
from ...scopes import Carried, like


def carried_flag(b: Builder, fault: Fault) -> Carried:
    current = like(fault.flag)
    following = b.fused(loaded(current) | loaded(fault.flag), current.shape, current.dtype)
    return Carried(literal(np.zeros(current.shape, current.dtype)), current, following)
