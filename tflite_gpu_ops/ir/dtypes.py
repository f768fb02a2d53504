"""bfloat16 among numpy's dtypes. The torch operators have it, and the scales of blockwise weights."""

import numpy as np


def bfloat16() -> np.dtype:
    import ml_dtypes  # its import can take a second, and few models need it

    return np.dtype(ml_dtypes.bfloat16)


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.kind == "V" and dtype.name == "bfloat16"


def is_floating(dtype: np.dtype) -> bool:
    """numpy does not count bfloat16 as a float."""
    return dtype.kind == "f" or is_bfloat16(dtype)
