"""One small function for each TFLite operator, by family. Importing a family adds it to the table."""

# ruff: noqa: F401
from . import (
    arithmetic,
    control,
    conversion,
    convolution,
    custom,
    detection,
    indexing,
    layout,
    matmul,
    normalization,
    recurrent,
    reduction,
    resize,
    shape,
    slicing,
    unary,
)
