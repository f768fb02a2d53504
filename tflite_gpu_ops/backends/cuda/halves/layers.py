"""The epilogue of a float16 layer, as epilogue.cuh reads it."""

from dataclasses import dataclass

import numpy as np

from ....ir.epilogue import ACCUMULATOR, Shortcut
from ....ir.expr import BOOL, FLOAT32, Expr, walk
from ....ir.indexing import INDEX_OPS, axes_in, size_of
from ....ir.operations import Convolution, Operand, Window
from ...spec import Argument, Input
from ..tail import float_bits, tail_body

HALF = np.dtype(np.float16)
# Each is finite at zero, which the channels hold that fill up a chunk.
_PLAIN = {"add", "subtract", "negate", "abs", "clip", "select", "elu", "gelu", "half_gelu", "less", "less_equal"}
_SPELLED = {"multiply": "__fmul_rn({0}, {1})", "hard_swish": "hard_swish({0})", "sigmoid": "sigmoid({0})"}
_SPELLED |= {"tanh": "tanhf({0})"}
_EXPONENTIALS = "sigmoid", "tanh", "elu", "gelu", "half_gelu"


@dataclass(frozen=True, eq=False)
class Layer:
    op: Convolution
    operands: dict[int, Operand]  # of its epilogue, by their positions among the block's inputs

    @property
    def is_served(self) -> bool:
        """A tail may load one constant, by channel."""
        epilogue = self.op.epilogue
        others = list(self.operands.values())
        if epilogue.residual:
            residual = others.pop()
            if residual.dtype != HALF or residual.shared or (self.shortcut.channels | self.shortcut.before) % 2:
                return False
        if self.op.stored.dtype != HALF or epilogue.dtype != FLOAT32 or epilogue.rounding or len(others) > 1:
            return False
        if any(not x.shared or x.dtype != FLOAT32 or x.size != self.op.window.out_channels for x in others):
            return False
        tail = epilogue.tail
        channel = None if tail is None else axes_in([tail])[-1]
        if others and size_of([] if channel is None else [channel]) != self.op.window.out_channels:
            return False
        return tail is None or all(_is_printable(node, channel) for node in walk([tail]))

    @property
    def shortcut(self) -> Shortcut:
        return self.op.epilogue.shortcut or Shortcut(self.op.window.out_channels)

    @property
    def residual_cells(self) -> int:
        return 0 if not self.op.epilogue.residual else self.shortcut.pool.taps if self.shortcut.pool else 1

    @property
    def finishing(self) -> int:
        """See `Sizes`."""
        tail = self.op.epilogue.tail
        of_tail = 0 if tail is None else 1 + any(node.op in _EXPONENTIALS for node in walk([tail]))
        return of_tail + self.residual_cells

    @property
    def arguments(self) -> tuple[Argument, Argument]:
        """The residual, and what the tail loads. Any tensor stands for one that is absent."""
        positions = list(self.operands) or [0]
        return Input(positions[-1]), Input(positions[0])

    def constants(self) -> dict[str, int]:
        epilogue, shortcut = self.op.epilogue, self.shortcut
        last = epilogue.residual.clamp if epilogue.residual else epilogue.bounds
        last_bits = _pair_bits if epilogue.tail is None else float_bits
        pool = shortcut.pool or Window(*(1,) * 7)
        return {
            "channels": self.op.window.out_channels,
            "adds": bool(epilogue.residual),
            "has_tail": epilogue.tail is not None,
            "low": float_bits(epilogue.bounds[0]),
            "high": float_bits(epilogue.bounds[1]),
            "last_low": last_bits(last[0]),
            "last_high": last_bits(last[1]),
            "residual_channels": shortcut.channels,
            "before": shortcut.before,
            "fill": _pair_bits(shortcut.fill),
            "pools": bool(shortcut.pool),
            "pool_rows": pool.kernel_height,
            "pool_columns": pool.kernel_width,
        } | {name: getattr(pool, name) for name in ("height", "width", "stride_y", "stride_x")}

    def tail(self, name: str, params: list[float]) -> str:
        """The function for the struct of that name. `params` gains the numbers that it reads."""
        if (root := self.op.epilogue.tail) is None:
            return ""

        def leaf(node: Expr) -> str:
            if node.op == "load":
                return "__ldg(operands.by_channel + channel)"
            params.append(node.number.item())
            return f"__ldg(operands.params + {len(params) - 1})"

        head = f"template <> DEVICE float tail<{name}>(float accumulator, Operands operands, int channel)"
        return f"{head} {tail_body(root, leaf, _SPELLED)}\n"


def _is_printable(node: Expr, last_axis: Expr | None) -> bool:
    if node.op == "load" and node.value[0] is not ACCUMULATOR:
        return isinstance(node.value[0], int) and len(node.args) == 1 and node.args[0] is last_axis
    if node.op in ("load", "param", "constant"):
        return node.dtype == FLOAT32
    is_on_floats = all(x.dtype in (FLOAT32, BOOL) for x in node.args)
    return node.op in INDEX_OPS or (is_on_floats and node.op in {*_PLAIN, *_SPELLED})


def _pair_bits(number: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.full(2, number, HALF).view(np.int32)[0])
