""".tflite bytes -> graph."""

from . import lowerings as lowerings  # importing them fills the table
from .checks import BadValueError
from .file import ModelFile, Subgraph, Tensor
from .reader import read_content, read_model
from .table import check_supported
from .walk import Importer, Lowered

__all__ = [
    "BadValueError",
    "Importer",
    "Lowered",
    "ModelFile",
    "Subgraph",
    "Tensor",
    "check_supported",
    "read_content",
    "read_model",
]
