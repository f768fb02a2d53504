"""What may run on a device whose floats are not IEEE's. The embedded profile, as on PowerVR, may round toward zero.

There `exact.cl` rounds products, quotients and conversions in integers. Float reductions and transcendental functions
stay on the device, since they are only close anywhere. Any other float arithmetic could change an integer, so it is
left to the CPU.
"""

from collections.abc import Iterable

from tflite_gpu_ops.ir.expr import FLOAT64, INT64, Expr, walk

from .device import Capacity
from .spec import ClLaunchSpec


def needs_ieee_floats(launch: ClLaunchSpec) -> bool:
    return bool(launch.macros.get("in_float32"))


def can_compute(capacity: Capacity, roots: Iterable[Expr]) -> bool:
    floats = [node for node in walk(roots) if node.is_float]
    if not capacity.has_float64 and any(node.dtype == FLOAT64 for node in floats):
        return False
    return capacity.has_ieee_floats or not any(map(_is_rounded_by_the_device, floats))


def _is_rounded_by_the_device(node: Expr) -> bool:
    return node.op in ("add", "subtract", "fma") or (node.op == "cast" and node.args[0].dtype in (INT64, FLOAT64))
