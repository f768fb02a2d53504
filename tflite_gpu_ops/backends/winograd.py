"""Winograd's F(4x4, 3x3): a tile of the result is OUTPUT [(FILTER f FILTERᵀ) * (INPUT d INPUTᵀ)] OUTPUTᵀ."""

import numpy as np

# TFLite's points. They lose less precision than the textbook 0, ±1 and ±2.
_POINTS = np.array([0, 0.5, -0.5, 1, -1]) * np.sqrt(2)


def _powers(rows: int) -> np.ndarray:
    """The last column is the point at infinity."""
    return np.column_stack([np.vander(_POINTS, rows, increasing=True).T, np.arange(rows) == rows - 1])


INPUT = np.linalg.inv(_powers(6)).round(14)  # rounded so that its zeros are exact
FILTER = _powers(3).T
OUTPUT = _powers(4)


def transformed_filters(weights: np.ndarray) -> np.ndarray:
    """From [out, 3, 3, in] to float32 [36, out, in]."""
    with np.errstate(all="ignore"):
        filters = np.einsum("ay,oyxi,bx->aboi", FILTER, weights, FILTER, optimize=True)
        return filters.reshape(36, *filters.shape[2:]).astype(np.float32, order="C")
