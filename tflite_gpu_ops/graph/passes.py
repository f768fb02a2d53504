"""From the lowered graph to the one that runs. No pass changes the bits of an integer."""

from collections.abc import Callable
from dataclasses import dataclass

from ..operations import Problem
from . import movement, tables
from .fusion import BLOCK_RULES, RULES, fc_fc_add, fuse
from .graph import Graph
from .joining import join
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
class Abilities:
    """Those of the back ends that will run the graph."""

    evaluate: Evaluate
    fuses_fc_fc_add: bool = False
    serves: Callable[[Problem], bool] = lambda problem: False  # asked of the steps that plain torch cannot run


def optimized(graph: Graph, abilities: Abilities, stores_halves: bool = False) -> Graph:
    graph = Rewriter(graph, _REWRITES, abilities.evaluate).graph
    graph = fuse(graph, [*RULES, *[fc_fc_add] * abilities.fuses_fc_fc_add])
    graph = in_half(graph) if stores_halves else graph
    return join(fuse(graph, BLOCK_RULES, abilities.serves), abilities.serves)
