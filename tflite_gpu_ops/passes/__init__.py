"""From the lowered graph to the one that runs. No pass changes the bits of an integer."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ..ir.graph import Graph
from ..ir.operations import Problem
from . import matmul, movement, tables
from .attention import fuse_attention, fuse_into_attention
from .byte_planes import in_byte_planes
from .channel_padding import pad_channels
from .concat_as_lookup import concats_as_lookups
from .concat_as_region import concats_as_regions
from .concat_in_place import join
from .excitation import fuse_excitation
from .float_blocks import fuse_float_blocks
from .fusion import BLOCK_RULES, RULES, expansion_into_depthwise, fc_fc_add, fuse, reshape_into_producer
from .layers import grow_epilogues
from .loops import arranged_loops
from .precision import in_half
from .regions import fuse_chains, fuse_regions
from .repeats import without_repeats
from .rewriting import Evaluate, Rewriter
from .row_ranges import with_row_ranges
from .split_layers import split_layers_into_one

_REWRITES = (
    tables.tabulated,
    tables.table_that_changes_nothing,
    tables.hoisted,
    movement.resize_that_blends_nothing,
    movement.take_of_take,
    movement.copy_of_copy,
    movement.blocks_into_dilation,
    movement.reshape_of_reshape,
    matmul.copies_into_matmul,
    matmul.matmul_into_copy,
    movement.padding_into_window,
)


@dataclass(frozen=True)
class Capabilities:
    """Those of the back ends that will run the graph."""

    evaluate: Evaluate
    fuses_fc_fc_add: bool = False
    supports: Callable[[Problem], str | None] = lambda problem: None  # the first back end with a kernel for it


def optimized(graph: Graph, capabilities: Capabilities, stores_halves: bool = False) -> Graph:
    graph = arranged_loops(graph, capabilities.supports)
    rewrites = *_REWRITES, functools.partial(split_layers_into_one, capabilities.supports)
    graph = Rewriter(graph, rewrites, capabilities.evaluate).graph
    graph = without_repeats(graph)
    graph = fuse_attention(graph, capabilities.supports)
    graph = in_byte_planes(graph, capabilities.supports)
    graph = fuse(graph, [*RULES, *[fc_fc_add] * capabilities.fuses_fc_fc_add])
    graph = in_half(graph) if stores_halves else graph
    graph = grow_epilogues(graph, capabilities.evaluate, capabilities.supports)
    graph = pad_channels(graph, capabilities.supports)
    graph = fuse_excitation(graph, capabilities.evaluate, capabilities.supports)
    graph = fuse(graph, BLOCK_RULES, capabilities.supports)
    graph = fuse(graph, [expansion_into_depthwise], capabilities.supports)
    graph = fuse_chains(concats_as_regions(graph), capabilities.supports)
    graph = fuse_float_blocks(graph, capabilities.supports)
    graph = fuse_into_attention(graph, capabilities.supports)
    graph = concats_as_lookups(graph, capabilities.evaluate, capabilities.supports)
    graph = join(graph, capabilities.supports)
    return with_row_ranges(fuse(fuse_regions(graph), [reshape_into_producer]), capabilities.supports)
