"""The body of a `forward`: which calls share a statement, and what the variables are called."""

import ast
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from .syntax import operand_tree, text_of, tree_of

GLOBALS = "self", "torch", "nn", "F", "batch"
_WIDTH = 96  # of an expression
_DEPTH = 2  # of functions and layers inside one another
_FAR = 16  # a layer's result that is read so many statements later is named after it
_CHEAP = operator.getitem, "expand", "flatten", "permute", "reshape", "squeeze", "transpose", "unsqueeze"


@dataclass
class _Statement:
    node: fx.Node
    tree: ast.expr
    reads: list[fx.Node]  # the nodes whose variables it reads
    layers: list[str]


def body_of(graph: fx.Graph, parameters: Sequence[str], results: Sequence[str]) -> list[str]:
    _move_to_readers(graph)
    *nodes, output = graph.nodes
    returned = output.args[0]
    named = dict(zip(returned, results, strict=True)) if isinstance(returned, tuple) else {}
    trees: dict[fx.Node, ast.expr] = dict(zip(nodes, map(ast.Name, parameters), strict=False))
    inner_reads: dict[fx.Node, list[fx.Node]] = {node: [] for node in trees}  # of what is written where it is used
    statements: list[_Statement] = []
    for node in nodes[len(parameters) :]:
        reads = [y for x in node.all_input_nodes for y in inner_reads.get(x, [x])]
        statement = _Statement(node, tree_of(node, trees), reads, [str(node.target)] * (node.op == "call_module"))
        is_batch_size = node.target == "size" and node.args[0] is nodes[0]
        if node.op == "get_attr" or (isinstance(node.meta["example"], int | torch.device) and not is_batch_size):
            trees[node], inner_reads[node] = statement.tree, reads
            continue
        while statements and (merged := _merged(statements[-1], statement, trees)):
            statements.pop()
            statement = merged
        statements.append(statement)
        if is_batch_size:
            named[node] = "batch"
        trees[node] = ast.Name(named.get(node, "x"))
    if statements and statements[-1].node is returned:
        last = statements.pop()
    else:
        last = _Statement(output, operand_tree(returned, trees), output.all_input_nodes, [])
    breaks = _name_variables([*statements, last], trees, named, {*GLOBALS, *parameters, *results})
    lines = []
    for statement in statements:
        lines.append(f"{text_of(trees[statement.node])} = {text_of(statement.tree)}")
        lines += [""] * (statement.node in breaks)
    values = last.tree.elts if isinstance(last.tree, ast.Tuple) else [last.tree]
    return [*lines, f"return {', '.join(map(text_of, values))}"]


def _move_to_readers(graph: fx.Graph) -> None:
    """A slice or a reshape needs no variable if it comes just before the call that reads it."""
    for node in reversed(list(graph.nodes)):
        if node.target in _CHEAP and len(node.users) == 1 and (reader := next(iter(node.users))).op != "output":
            reader.prepend(node)


def _merged(first: _Statement, second: _Statement, trees: dict[fx.Node, ast.expr]) -> _Statement | None:
    """The second with the first written inside it, if nothing else reads that and the whole is easy to read."""
    is_read_once = len(first.node.users) == second.reads.count(first.node) == 1
    if not is_read_once or first.node.target == "size" or (first.layers and second.layers):
        return None
    variable = trees[first.node]
    if sum(x is variable for x in ast.walk(second.tree)) != 1:
        return None
    tree = _replaced(second.tree, variable, first.tree)
    has_brackets = any(isinstance(x, ast.Attribute) and isinstance(x.value, ast.BinOp) for x in ast.walk(tree))
    is_on_a_line = len(text_of(tree)) <= _WIDTH and _depth(tree) <= _DEPTH
    if not is_on_a_line or (has_brackets and second.node.target != "clamp"):
        return None
    reads = [*first.reads, *(x for x in second.reads if x is not first.node)]
    return _Statement(second.node, tree, reads, first.layers + second.layers)


def _replaced(tree: Any, old: ast.expr, new: ast.expr) -> Any:
    """A copy. Variables stay the same objects, since they get their names later."""
    if tree is old:
        return new
    if isinstance(tree, list):
        return [_replaced(x, old, new) for x in tree]
    if not isinstance(tree, ast.AST) or isinstance(tree, ast.Name):
        return tree
    return type(tree)(**{field: _replaced(x, old, new) for field, x in ast.iter_fields(tree)})


def _depth(tree: ast.AST) -> int:
    is_function = isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name)
    return is_function + max(map(_depth, ast.iter_child_nodes(tree)), default=0)


def _name_variables(
    statements: Sequence[_Statement], trees: dict[fx.Node, ast.expr], named: dict[fx.Node, str], taken: set[str]
) -> set[fx.Node]:
    """A name is used again once its value is dead. Gives the statements that end a block, where its branches meet."""
    last_reads = {x: number for number, statement in enumerate(statements) for x in statement.reads}
    alive: dict[fx.Node, str] = {}
    breaks = set()
    for number, (statement, following) in enumerate(itertools.pairwise(statements)):
        node, before = statement.node, len(alive)
        alive = {x: name for x, name in alive.items() if last_reads[x] > number}
        if node in named:
            continue
        is_far = last_reads[node] > number + _FAR
        if is_far and statement.layers and statement.layers[0] not in {*taken, *alive.values()}:
            name = statement.layers[0]
            taken.add(name)
        else:
            names = itertools.chain("xyzuvw", (f"x{n}" for n in itertools.count(1)))
            name = alive[node] = next(x for x in names if x not in taken and x not in alive.values())
        trees[node].id = name  # type: ignore[attr-defined]
        if before > 1 == len(alive) and following.layers:
            breaks.add(node)
    return breaks
