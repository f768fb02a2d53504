"""A convolution with the tensors that it connects, and what every kernel is told of it."""

import functools
import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..arithmetic.packing import Row, Word
from ..arithmetic.rounding import Float32Product
from ..operations import Convolution, Slot
from ..recipe import Argument, Call, Input, pack_convolution_epilogue
from .weights import weight_offset


@dataclass(frozen=True, eq=False)
class Layer:
    op: Convolution
    x_dtype: np.dtype
    x: Argument = Input(0)
    y: Argument = Call.OUTPUT
    slot: Slot | None = None

    @property
    def y_dtype(self) -> np.dtype:
        epilogue = self.op.epilogue
        return epilogue.dtype if epilogue.table is None else epilogue.table.dtype

    @functools.cached_property
    def offset(self) -> int:
        return weight_offset(self.op) or 0

    @property
    def is_served(self) -> bool:
        are_bytes = self.x_dtype.itemsize == self.op.epilogue.dtype.itemsize == self.y_dtype.itemsize == 1
        splits_pixels = self.slot and self.slot.run % self.op.window.out_channels
        return are_bytes and weight_offset(self.op) is not None and not splits_pixels

    def alignment(self, row_bytes: int) -> int:
        """Of the rows of the result in memory, up to 16."""
        return math.gcd(16, row_bytes, *((self.slot.pitch, self.slot.start) if self.slot else ()))

    def arguments(self, words: np.ndarray, more: np.ndarray) -> tuple[Argument, ...]:
        return self.x, Input(-1), self.y, words, Call.SAMPLES, more

    def packed(self, row_length: int) -> tuple[dict[str, Any], np.ndarray]:
        """The form that epilogue.cuh is compiled for, and the words that it reads."""
        packed = pack_convolution_epilogue(self.op, row_length, self.op.zero_point, self.offset)
        scales = packed.words[Word.ROWS :].reshape(-1, row_length)[[Row.MULTIPLIER, Row.SHIFT]]
        rounding = self.op.epilogue.rounding
        return (
            asdict(packed.form)
            | {
                "x_signed": self.x_dtype.kind == "i",
                "value_signed": self.op.epilogue.dtype.kind == "i",  # and the residual, before any table
                "y_signed": self.y_dtype.kind == "i",
                "offsets_weights": self.offset != 0,
                "has_one_scale": (scales == scales[:, :1]).all(),
                "has_small_products": isinstance(rounding, Float32Product) and self._has_small_products(rounding),
            },
            packed.words,
        )

    def _has_small_products(self, rounding: Float32Product) -> bool:
        """Whether no input can carry a scaled sum out of the range in which one addition rounds it."""
        bias = 0 if self.op.epilogue.bias is None else np.abs(self.op.epilogue.bias.astype(np.int64))
        reach = bias + (255 + abs(self.op.zero_point)) * np.abs(self.op.weights).sum((1, 2, 3), dtype=np.int64)
        return bool((reach * np.abs(rounding.scale) < 2**22).all())
