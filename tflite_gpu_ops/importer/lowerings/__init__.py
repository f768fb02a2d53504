"""One small function for each TFLite operator, by family."""

from . import convolution, elementwise, reduction, shape

__all__ = ["convolution", "elementwise", "reduction", "shape"]
