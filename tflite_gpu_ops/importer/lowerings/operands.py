"""Operands and options in the forms that several families of lowerings want them in."""

from ...ir.expr import Expr
from ..builder import Builder, loaded
from ..checks import require


def scalar(b: Builder, position: int) -> Expr:
    """An input of one value, which may differ by sample."""
    x = b.input(position)
    require(x.operand.size == 1, f"input {position} must be one value, not {list(x.shape)}")
    return loaded(x, ())


def vector_option(b: Builder, name: str) -> list:
    return b.options[f"{name}AsNumpy"].tolist() if b.options[f"{name}Length"] else []


def require_type(b: Builder, types: tuple[str, ...], *positions: int) -> None:
    for position in positions:
        kind = b.tensor(position).type
        require(kind in types, f"input {position} must be {' or '.join(types)}, not {kind}")
