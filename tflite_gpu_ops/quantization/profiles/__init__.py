"""Whose bits the integer operators give. A profile turns scales into the primitives that kernels know."""

from .floats import Scan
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

PROFILES: dict[str, Profile] = {"reference": REFERENCE, "xnnpack": Xnnpack(), "micro": Micro()}

__all__ = [
    "PROFILES",
    "REFERENCE",
    "BilinearRounding",
    "BlockwiseLayer",
    "DeclinedError",
    "DynamicLayer",
    "DynamicQuantMode",
    "DynamicScaling",
    "Feature",
    "Profile",
    "Scan",
]
