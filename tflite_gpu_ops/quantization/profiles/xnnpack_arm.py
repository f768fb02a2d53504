"""LiteRT 2.4.1's default on Linux aarch64, where some core is neither a Cortex-A53 nor an A55."""

import numpy as np

from ...ir.rounding import FixedPoint, Rounding, fixed_product, split
from ..affine import Affine
from ..processors import ARM64
from .builtin_arm import BuiltinArm
from .layers import Caveat, ProductLayer
from .reference import Profile
from .xnnpack import Xnnpack, multiply_scale, product_scales


class XnnpackArm(Xnnpack):
    processor = ARM64
    dynamic_range_caveat = Caveat.CORE  # those with dot products take KleidiAI's kernels, which round otherwise

    @property
    def fallback(self) -> Profile:
        return BuiltinArm()

    def convolution(self, layer: ProductLayer) -> Rounding:
        return _rndnu(product_scales(layer)) if layer.x.dtype == np.uint8 else super().convolution(layer)

    def multiply(self, a: Affine, b: Affine, y: Affine) -> Rounding:
        return _rndnu(multiply_scale(a, b, y))


def _rndnu(scales: np.ndarray) -> FixedPoint:
    """XNNPACK's rounding to nearest with ties up, of the exact product."""
    multiplier, exponent = split(scales)
    return fixed_product(multiplier, 31 - exponent)
