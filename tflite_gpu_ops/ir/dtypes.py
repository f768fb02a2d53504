"""bfloat16 among numpy's dtypes. Only the torch operators have it: no file does."""

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def is_floating(dtype: np.dtype) -> bool:
    """numpy does not count bfloat16 as a float: its kind is "V"."""
    return dtype.kind == "f" or dtype == BFLOAT16
