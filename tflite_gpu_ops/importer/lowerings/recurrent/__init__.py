"""Operators that keep state in variable tensors."""

from . import lstm, svdf

__all__ = ["lstm", "svdf"]
