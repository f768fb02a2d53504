"""From the lowered graph to the one that runs. No pass changes the bits of an integer."""

from collections.abc import Callable
from dataclasses import dataclass

from ..ir.graph import Graph
from ..ir.operations import Problem
from . import movement, tables
from .concat_in_place import join
from .fusion import BLOCK_RULES, RULES, fc_fc_add, fuse
from .precision import in_half
from .rewriting import Evaluate, Rewriter

_REWRITES = (
    tables.tabulated,
    tables.table_that_changes_nothing,
    tables.hoisted,
    movement.resize_that_blends_nothing,
    movement.selection_of_selection,
    movement.copy_of_copy,
    movement.blocks_into_dilation,
    movement.reshape_of_reshape,
    movement.padding_into_convolution,
)


@dataclass(frozen=True)
class Capabilities:
    """Those of the back ends that will run the graph."""

    evaluate: Evaluate
    fuses_fc_fc_add: bool = False
    supports: Callable[[Problem], bool] = lambda problem: False  # asked of the steps that plain torch cannot run


def optimized(graph: Graph, capabilities: Capabilities, stores_halves: bool = False) -> Graph:
    graph = Rewriter(graph, _REWRITES, capabilities.evaluate).graph
    graph = fuse(graph, [*RULES, *[fc_fc_add] * capabilities.fuses_fc_fc_add])
    graph = in_half(graph) if stores_halves else graph
    return join(fuse(graph, BLOCK_RULES, capabilities.supports), capabilities.supports)
