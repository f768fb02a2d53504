"""LiteRT 2.4.1's default on Linux aarch64, where all cores are Cortex-A53 or A55."""

import numpy as np

from ...ir.rounding import Rounding, ShiftedProduct, fixed_product
from .layers import ProductLayer
from .xnnpack import product_scales
from .xnnpack_arm import XnnpackArm

_MOST_DEPTHWISE_TAPS = 25


class XnnpackA53(XnnpackArm):
    def convolution(self, layer: ProductLayer) -> Rounding:
        if layer.x.dtype != np.uint8 or _has_depthwise_kernel(layer):
            return super().convolution(layer)
        return _rndnu16(float(product_scales(layer)[0]))


def _has_depthwise_kernel(layer: ProductLayer) -> bool:
    """XNNPACK goes by the shapes, so a CONV_2D may have one too."""
    if layer.operator not in ("CONV_2D", "DEPTHWISE_CONV_2D") or layer.window is None:
        return False
    is_depthwise = layer.weight_shape[3] == 1 and layer.window.channels == layer.window.out_channels
    return is_depthwise and layer.window.taps <= _MOST_DEPTHWISE_TAPS


def _rndnu16(scale: float) -> Rounding:
    """The sum is rounded to 16 bits, and so is the multiplier. What saturates there would be clamped anyway."""
    fraction, exponent = np.frexp(scale)
    multiplier, bits = int(fraction * 2**15 + 0.5), -int(exponent)
    if multiplier == 2**15:
        multiplier, bits = 2**14, bits - 1
    if bits > 31:
        return fixed_product(0, 1)
    return ShiftedProduct(bits, multiplier) if bits > 0 else fixed_product(multiplier, 15 + bits)
