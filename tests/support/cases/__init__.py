"""Seeded models for every operator. A case takes a generator and an operator's name, and gives the file's bytes."""

from . import (
    elementwise,
    movement,
    older_layers,
    products,
    rearranging,
    scattering,
    sound,
    stablehlo,
    stateful,
    whole_rows,
)
from .registry import CASES

__all__ = [
    "CASES",
    "elementwise",
    "movement",
    "older_layers",
    "products",
    "rearranging",
    "scattering",
    "sound",
    "stablehlo",
    "stateful",
    "whole_rows",
]
