"""The float network that a file was made from, and which of its tensors are the file's."""

from .network import FloatNetwork, full_precision
from .opening import TwinSource, names_twin, open_twin, twin_path
from .side import twin_side

__all__ = ["FloatNetwork", "TwinSource", "full_precision", "names_twin", "open_twin", "twin_path", "twin_side"]
