"""What a runtime's float operators make of NaN, infinities and signed zeros, where runtimes differ."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from .layers import Function


class Scan(Enum):
    """How the search for a largest value treats NaN. That for a smallest one mirrors it."""

    IN_LANES = auto()  # a vector loop, which passes over NaN except in a few places
    FROM_FINITE = auto()  # it starts from the lowest finite value, which beats NaN and -inf
    FROM_FIRST = auto()  # it starts from the first value, which wins if it is NaN
    RESTARTING = auto()  # NaN replaces the best so far, and the next value replaces NaN


@dataclass(frozen=True)
class FloatRules:
    """The defaults are those of LiteRT's reference kernels."""

    keeps_finite: bool = True  # a fused activation, even NONE, clamps to the finite floats
    sums_finite: bool = True  # ADD_N does so after each term, and an LSTM after each matrix product
    swaps_broadcast: bool = False  # MAXIMUM and MINIMUM put a repeated operand second, and a lone constant first
    functions: Mapping[str, Function] = field(default_factory=dict)  # by operator, where they leave libm's at the edges
    casts_nan_to_zero: bool = False  # and otherwise to the integer's largest value
    activates_nan_to_high: bool = False  # a recurrent layer's bounded activation does so, and otherwise to low
    averages_nan_to_low: bool = False  # AVERAGE_POOL_2D's clamp turns NaN into its lower bound
    convolves_nan_to_high: bool = False  # CONV_3D's clamp turns NaN into its upper bound
    slides_response_window: bool = False  # LOCAL_RESPONSE_NORMALIZATION has a running sum, over one more channel
    arg_scan: Scan = Scan.IN_LANES  # ARG_MAX and ARG_MIN
    axes_scan: Scan = Scan.FROM_FINITE  # REDUCE_MAX and REDUCE_MIN
    whole_scan: Scan = Scan.FROM_FIRST  # the same, over every axis
    vector_length: int | None = None  # the same work in lanes from this many adjacent values on

    def extreme_scan(self, is_whole: bool, adjacent: int) -> Scan:
        """REDUCE_MAX's scan, where the innermost reduced axes hold `adjacent` values."""
        if self.vector_length and adjacent >= self.vector_length:
            return Scan.IN_LANES
        return self.whole_scan if is_whole else self.axes_scan
