"""Reductions of the rows that share a segment's number."""

import math

import numpy as np

from ...ir.expr import FLOAT32, INT32, INT64, Expr, call, constant, param, select
from ...ir.graph import Value
from ...ir.indexing import affine, clipped, indices, offset_in, strides_of
from ..builder import Builder, literal, loaded, loaded_at
from ..checks import require
from ..schema.model_generated import CombinerType
from ..table import FLOAT, lowers
from .combiners import LARGEST, LEAST, PRODUCT, SUM, Combiner
from .operands import require_type
from .scatter import NO_ROW, row_at, scattered

_TYPES = [(kind, "int32", kind) for kind in (*FLOAT, "int32")]
_COMBINERS = {"MAX": LARGEST, "MIN": LEAST, "PROD": PRODUCT, "SUM": SUM}


@lowers("SEGMENT_SUM", "", _TYPES)
def segment_sum(b: Builder) -> None:
    """The last id decides the result's shape."""
    ids = b.constant(1)
    require(ids.ndim == 1, f"the ids must be a vector, not {list(ids.shape)}")
    steps = np.diff(ids.astype(INT64), prepend=0)
    is_bad = np.array(steps[:1].any() or not np.isin(steps, (0, 1)).all())
    b.fail_where(loaded(literal(is_bad)), "the ids must start at 0, and grow by at most 1")
    _reduce_segments(b, SUM, int(ids.max(initial=-1)) + 1)


@lowers("UNSORTED_SEGMENT_MAX", "", _TYPES)
@lowers("UNSORTED_SEGMENT_MIN", "", _TYPES)
@lowers("UNSORTED_SEGMENT_PROD", "", _TYPES)
@lowers("UNSORTED_SEGMENT_SUM", "", _TYPES)
def unsorted_segments(b: Builder) -> None:
    """A row with a negative id is left out."""
    require_type(b, ("int32",), 2)
    (segments,) = b.integers(2)
    require(segments >= 0, f"it cannot have {segments} segments")
    b.fail_where(b.load(1) >= param(segments, INT32), f"an id is not below {segments}")
    _reduce_segments(b, _COMBINERS[b.operator.name.rpartition("_")[2]], segments)


def _reduce_segments(b: Builder, combiner: Combiner, segments: int) -> None:
    x, ids = b.input(0), b.input(1)
    require(x.shape[: len(ids.shape)] == ids.shape, f"ids {list(ids.shape)} do not fit the data {list(x.shape)}")
    count, inner = ids.operand.size, x.shape[len(ids.shape) :]
    rows = b.fused(row_at([loaded(ids, [count])], [segments]), [count], INT32)
    start = constant(np.nan_to_num(x.dtype.type(combiner.identity(x.dtype))), x.dtype)  # a finite one
    y = scattered(b, combiner, start, segments, rows, b.reshaped(x, (count, math.prod(inner))))
    b.define(b.reshaped(y, (segments, *inner)))


@lowers("EMBEDDING_LOOKUP_SPARSE", "EmbeddingLookupSparseOptions", [("float32",) * 3], at=[4, 3])
def embedding_lookup_sparse(b: Builder) -> None:
    """All coordinates of an entry but the last name its bag, which sums the weighted rows of the table."""
    ids, entries, weights, table = map(b.input, (0, 1, 3, 4))
    require_type(b, ("int32",), 0, 1, 2)
    *sizes, _ = b.integers(2)
    count, width = ids.operand.size, math.prod(table.shape[1:])
    fits = ids.shape == weights.shape == (count,) and entries.shape == (count, len(sizes) + 1)
    require(fits and min(sizes, default=0) >= 0, "its ids, indices, dense shape and weights do not agree")
    require(len(table.shape) >= 2 and table.operand.size, f"{list(table.shape)} is no table")
    b.limits.check_tensor("the result", (*sizes, width), FLOAT32.itemsize)
    b.fail_where(row_at([loaded(ids)], table.shape[:1]) == NO_ROW, f"an id is outside 0 to {table.shape[0] - 1}")
    height, bags = math.prod(sizes), _bags(b, entries, sizes)
    row = clipped(loaded(ids, (count, 1)), table.shape[0])
    term = loaded_at(table, offset_in((table.shape[0], width), (row, indices([width])[0]))) * loaded(
        weights, (count, 1)
    )
    y = _bag_sums(b, height, bags, b.fused(term, (count, width)))
    if b.options["Combiner"] != CombinerType.SUM:
        y = b.fused(loaded(y) / _divisors(b, height, bags), y.shape)
    b.define(b.reshaped(y, (*sizes, *table.shape[1:])))


def _bags(b: Builder, entries: Value, sizes: list[int]) -> Value:
    """Like LiteRT, it checks only that each place is inside the result."""
    count, depth = entries.shape
    (entry,) = indices([count])
    place = constant(0, INT64)
    for axis, stride in enumerate(strides_of(sizes)):
        place = place + loaded_at(entries, affine([(entry, depth)], axis)).cast(INT64) * param(stride, INT32)
    return b.fused(row_at([place], [math.prod(sizes)]), [count], INT32)


def _divisors(b: Builder, height: int, bags: Value) -> Expr:
    """LiteRT divides a bag whenever its entries end, so it would divide twice one whose entries lie apart."""
    combiner, (count,) = b.options["Combiner"], bags.shape
    require(combiner in (CombinerType.MEAN, CombinerType.SQRTN), f"the combiner {combiner} does not exist")
    b.fail_where(loaded(bags) == NO_ROW, "an index is outside the dense shape")
    (entry,) = indices([count])
    is_first = (entry == 0) | (loaded(bags) != loaded_at(bags, clipped(entry - 1, count)))
    runs = loaded(_bag_sums(b, height, bags, b.fused(is_first, (count, 1), INT32)))
    b.fail_where(runs > 1, "the entries of a bag must follow each other")
    weight = b.load(3)
    is_mean = combiner == CombinerType.MEAN
    total = loaded(_bag_sums(b, height, bags, b.fused(weight if is_mean else weight * weight, (count, 1))))
    return select(runs == 0, 1.0, total if is_mean else call("sqrt", total))


def _bag_sums(b: Builder, height: int, bags: Value, terms: Value) -> Value:
    return scattered(b, SUM, constant(0, terms.dtype), height, bags, terms)
