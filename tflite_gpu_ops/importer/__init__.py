""".tflite bytes -> graph."""

from . import lowerings as lowerings  # importing them fills the table
from .bundles import read_content, unbundled
from .checks import BadValueError
from .file import ModelFile, Subgraph, Tensor
from .lowerings import half as half  # it extends the rows of all the others
from .reader import read_model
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
    "unbundled",
]
