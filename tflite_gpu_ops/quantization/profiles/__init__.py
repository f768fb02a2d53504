"""Whose bits the integer operators give. A profile turns scales into the primitives that kernels know."""

from .builtin_arm import BuiltinArm
from .floats import Scan
from .layers import Caveat, Function, Loops, Pointwise, ProductLayer, Reduction
from .micro import Micro
from .reference import (
    REFERENCE,
    BilinearRounding,
    BlockwiseLayer,
    DeclinedError,
    DynamicLayer,
    DynamicQuantMode,
    DynamicScaling,
    Feature,
    Profile,
)
from .xnnpack import Xnnpack
from .xnnpack_a53 import XnnpackA53
from .xnnpack_arm import XnnpackArm

PROFILES: dict[str, Profile] = {
    "reference": REFERENCE,
    "xnnpack": Xnnpack(),
    "micro": Micro(),
    "xnnpack-arm": XnnpackArm(),
    "xnnpack-a53": XnnpackA53(),
    "builtin-arm": BuiltinArm(),
}

__all__ = [
    "PROFILES",
    "REFERENCE",
    "BilinearRounding",
    "BlockwiseLayer",
    "Caveat",
    "DeclinedError",
    "DynamicLayer",
    "DynamicQuantMode",
    "DynamicScaling",
    "Feature",
    "Function",
    "Loops",
    "Pointwise",
    "ProductLayer",
    "Profile",
    "Reduction",
    "Scan",
]
