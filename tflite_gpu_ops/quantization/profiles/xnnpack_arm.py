"""LiteRT 2.4.1's default on Linux aarch64, where some core is neither a Cortex-A53 nor an A55."""

import numpy as np

from ...ir.epilogue import Epilogue
from ...ir.expr import select
from ...ir.rounding import FixedPoint, Float32Product, Rounding, fixed_product, split
from ...ir.stages import apply_epilogue
from ..affine import Affine
from ..processors import ARM64
from .builtin_arm import BuiltinArm
from .layers import Caveat, Loops, Pointwise, ProductLayer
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

    def quantize(self, y: Affine, size: int) -> Pointwise | Loops[Pointwise]:
        """NaN gives the zero point."""
        epilogue = Epilogue(y.dtype, rounding=Float32Product(np.array([y.inverse_scale])), zero_point=y.zero_point)
        return lambda x: apply_epilogue(select(x != x, 0.0, x), epilogue)

    def multiply(self, a: Affine, b: Affine, y: Affine) -> Rounding:
        return _rndnu(multiply_scale(a, b, y))


def _rndnu(scales: np.ndarray) -> FixedPoint:
    """XNNPACK's rounding to nearest with ties up, of the exact product."""
    multiplier, exponent = split(scales)
    return fixed_product(multiplier, 31 - exponent)
