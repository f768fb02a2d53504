"""How large a model may be before it is refused."""

import math
from dataclasses import dataclass

from .errors import ModelError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on one sample of a model. The batch size does not count against them."""

    tensor_bytes: int = 2**30
    rank: int = 8
    operators: int = 100_000
    total_bytes: int = 2**32  # of the constants made at load, and of the tensors that are alive at once
    subgraph_depth: int = 32
    loop_turns: int = 20_000  # of all loops together, the steps of a sequence included

    def check_tensor(self, what: str, shape: tuple[int, ...], itemsize: int) -> None:
        self.check("rank", len(shape), f"the rank of {what}")
        # An empty axis must not hide huge ones beside it.
        self.check("tensor_bytes", math.prod(max(size, 1) for size in shape) * itemsize, f"the size of {what}")

    def check(self, limit: str, value: int, what: str) -> None:
        if value > getattr(self, limit):
            raise ModelError(
                f"{what} is {value:,}, past the limit of {getattr(self, limit):,}; "
                f"pass limits=Limits({limit}=...) to allow it"
            )
