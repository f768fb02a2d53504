"""Operators that keep state in variable tensors."""

from . import lstm, rnn, svdf

__all__ = ["lstm", "rnn", "svdf"]
