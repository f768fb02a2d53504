""".tflite bytes -> graph."""

from . import lowerings as lowerings  # importing them fills the table
from .builder import Lowered, check_supported, lower
from .file import ModelFile, Subgraph, Tensor
from .reader import read_model

__all__ = ["Lowered", "ModelFile", "Subgraph", "Tensor", "check_supported", "lower", "read_model"]
