"""Says a graph in regions alone, which are the stages of a kernel that has a block for each sample."""

from dataclasses import replace

from ...ir.expansion import concatenated, convolution_by_sums, expanded
from ...ir.expr import is_computable
from ...ir.graph import Graph, Node, Value
from ...ir.indexing import axes_in, indices, load_all, size_of, store
from ...ir.operations import Concat, Convolution, DynamicConvolution, Fused
from ...ir.regions import bytes_of_a_cell, reduced_axes
from ..regions import fuse_regions
from ..rewriting import is_reshape

_MOST_STAGES = 32  # a kernel's arguments have an end


def bytes_read(stages: Graph) -> int:
    """The measure of a block's work for one sample. Its tiles' sides are powers of two, and spare lanes count."""
    total = 0
    for stores in (node.operation.stores for node in stages.nodes if isinstance(node.operation, Fused)):
        columns = size_of(reduced_axes(stores))
        sides = size_of(axes_in(stores)) // columns, columns
        total += bytes_of_a_cell(stores) << sum((side - 1).bit_length() for side in sides)
    return total


def as_stages(body: Graph) -> Graph | None:
    """Each result gets a copy of its own, which then joins the region that computes it."""
    if not all(is_computable(x.dtype) for x in body.outputs):
        return None
    copies = [copy_step(y, Value(y.shape, y.dtype)) for y in body.outputs]
    nodes = [node if is_reshape(node) else _as_region(node) for node in body.nodes]
    if not all(nodes):
        return None
    fused = fuse_regions(Graph(body.inputs, (*filter(None, nodes), *copies), tuple(node.output for node in copies)))
    return fused if len(fused.nodes) <= _MOST_STAGES else None


def _as_region(node: Node) -> Node | None:
    op, problem = node.operation, node.problem
    if problem is None or not all(is_computable(x.dtype) for x in problem.inputs):
        return None
    if isinstance(op, Convolution | DynamicConvolution):
        return replace(node, operation=convolution_by_sums(op, problem))
    region = concatenated(op, problem) if isinstance(op, Concat) else expanded(problem)
    return replace(node, operation=region) if region else None


def copy_step(x: Value, y: Value) -> Node:
    size = x.operand.size
    return Node(Fused("copy", (store(0, indices([size])[0], load_all(0, x.dtype, [size])),)), (x,), (y,), ())
