"""LiteRT's TensorBuffer, in host memory."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

# Those that LiteRT takes. float64 is not among them, so numpy's default type never passes for float32.
_DTYPES = "bfloat16", "bool", "float8_e4m3fn", "float8_e5m2", "float16", "float32", "int8", "int32", "int64", "uint8"


class TensorBuffer:
    """As in LiteRT, `write` and `read` move bytes from the buffer's start, and convert nothing."""

    def __init__(self, array: np.ndarray) -> None:
        self._array: np.ndarray | None = array

    @classmethod
    def create_from_host_memory(cls, data_array: np.ndarray) -> Self:
        """The buffer is flat, and shares the array's memory."""
        _check_array(data_array)
        _check_dtype(data_array.dtype)
        if not data_array.flags.c_contiguous:
            raise ValueError("data_array must be C-contiguous, since the buffer shares its memory")
        return cls(data_array.reshape(-1))

    @property
    def array(self) -> np.ndarray:
        """The buffer itself, in its own type and shape. LiteRT has no such property."""
        if self._array is None:
            raise RuntimeError("this TensorBuffer was destroyed")
        return self._array

    def write(self, data_array: np.ndarray) -> None:
        _check_array(data_array)
        self._first_bytes(data_array)[...] = _bytes_of(np.ascontiguousarray(data_array))

    def read(self, num_elements: int | Sequence[int], output_dtype: DTypeLike) -> np.ndarray:
        try:
            dtype = np.dtype(output_dtype)
        except TypeError:
            raise ValueError(f"output_dtype must be a numpy type, got {output_dtype!r}") from None
        result = np.empty(num_elements, dtype)
        _bytes_of(result)[...] = self._first_bytes(result)
        return result

    def get_tensor_details(self) -> dict[str, Any]:
        return {"dtype": self.array.dtype.name, "shape": list(self.array.shape)}

    def destroy(self) -> None:
        self._array = None

    def _first_bytes(self, other: np.ndarray) -> np.ndarray:
        """As many as `other` has."""
        if other.dtype != self.array.dtype:
            _check_dtype(other.dtype)
        if other.nbytes > self.array.nbytes:
            raise RuntimeError(
                f"{other.dtype}{list(other.shape)} is larger than this buffer of "
                f"{self.array.dtype}{list(self.array.shape)}"
            )
        return _bytes_of(self.array)[: other.nbytes]


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _check_array(array: object) -> None:
    if not isinstance(array, np.ndarray):
        raise ValueError(f"data_array must be a numpy array, got {type(array).__name__}")


def _check_dtype(dtype: np.dtype) -> None:
    if dtype.name not in _DTYPES or not dtype.isnative:
        raise ValueError(f"a TensorBuffer takes {', '.join(_DTYPES)} or its tensor's own type, but got {dtype}")
