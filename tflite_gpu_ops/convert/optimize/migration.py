"""Loads the state dicts of the first release's optimized modules.

Those were one flat graph, whose `<node>_fused` modules held folded weights in place of their layers'. Elsewhere a
module was wrapped, as a `graph_module` beside the `original`.
"""

import collections
import contextlib
import copy
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ...optimization.tracing import Tracer
from .convolution import Conv2d
from .folding import Chain, Norm, Source
from .forward import OptimizedForward
from .fused import Cat, Softmax
from .layers import kind_of
from .tracing import is_layer

Module = torch.nn.Module
Tensor = torch.Tensor
Tensors = dict[str, Tensor]

_FLAT_NAME = re.compile(r"\w+_fused_*|_tensor_constant\d+")


def migrate_state_dict(module: Module, state: Tensors, prefix: str, *_: Any) -> None:
    """A hook before `load_state_dict`, which pickles name. What it does not recognize is left for torch to report."""
    own = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
    own = {name: x for key, x in own.items() if (name := _unwrapped(module, key)) is not None}
    heads = {key.partition(".")[0] for key in own}
    if any(_FLAT_NAME.fullmatch(head) and not hasattr(module, head) for head in heads):
        own = _unflattened(module, own)
    elif _fuses_no_weights(module) and module.state_dict().keys() - own.keys():
        with contextlib.suppress(fx.proxy.TraceError):
            own = _unflattened(module, own)
    state.update({prefix + key: x for key, x in own.items()})


def _fuses_no_weights(module: Module) -> bool:
    """No key then shows a flat graph, which still left out the layers that it never called."""
    forward = vars(module).get("forward")
    plan = forward.current_plan() if isinstance(forward, OptimizedForward) else None
    kinds = {
        type(replacement)
        for parts, replacement in (plan.changes if plan else ())
        if not isinstance(replacement, Conv2d) or _is_conv_layer(parts[0])
    }
    return kinds in ({Cat}, {Softmax}, {Cat, Softmax})


def _is_conv_layer(part: Any) -> bool:
    """That release left subclasses and functions to torch."""
    return kind_of(part) is torch.nn.Conv2d


def _unwrapped(module: Any, key: str) -> str | None:
    *path, leaf = key.split(".")
    kept = []
    for name in path:
        if name in ("graph_module", "original") and module is not None and not hasattr(module, name):
            if name == "graph_module":
                return None
        else:
            kept.append(name)
            module = getattr(module, name, None)
    return ".".join([*kept, leaf])


class _FlatTracer(Tracer):
    """It enters the modules that lost tensors to the flat graph, and so gives nodes the names that they had."""

    def __init__(self, state: Tensors) -> None:
        super().__init__()
        self.state = state

    def is_leaf_module(self, module: Module, name: str) -> bool:
        return is_layer(module) or all(key in self.state for key in module.state_dict(prefix=f"{name}."))


def _unflattened(module: Module, state: Tensors) -> Tensors:
    if is_layer(module):
        return {key.removeprefix("0."): x for key, x in _unflattened(torch.nn.Sequential(module), state).items()}
    tensors = {id(x): x for x in (*module.parameters(), *module.buffers())}
    graph = _FlatTracer(state).trace(copy.deepcopy(module, tensors))  # fx leaves its constants in the module
    state = {key: x for key, x in state.items() if not key.startswith("_tensor_constant")}
    _unfold_convolutions(module, graph, state)
    _split_linears(module, graph, state)

    current = module.state_dict()
    used = {str(node.target) for node in graph.nodes if node.op in ("call_module", "get_attr")}
    for key in used & state.keys() - current.keys():  # fx made a buffer of every tensor that it read
        operator.attrgetter(key)(module).copy_(state.pop(key))
    return {key: x for key, x in current.items() if used.isdisjoint(_with_owners(key))} | state


def _with_owners(key: str) -> Iterator[str]:
    while key:
        yield key
        key = key.rpartition(".")[0]


def _layer(module: Module, node: Any, kind: type) -> Any:
    layer = module.get_submodule(node.target) if getattr(node, "op", None) == "call_module" else None
    return layer if layer is not None and kind_of(layer) is kind else None


def _unfold_convolutions(module: Module, graph: fx.Graph, state: Tensors) -> None:
    uses = collections.defaultdict(list)
    for node in graph.nodes:
        if _layer(module, node, torch.nn.Conv2d) and f"{node.name}_fused.weight" in state:
            following = next(iter(node.users)) if len(node.users) == 1 else None
            norm = _layer(module, following, torch.nn.BatchNorm2d)
            is_folded = norm and norm.running_var is not None and not (norm._forward_hooks or norm._forward_pre_hooks)
            weight = state.pop(f"{node.name}_fused.weight")
            bias = state.pop(f"{node.name}_fused.bias", None)
            uses[str(node.target)].append((str(following.target) if following and is_folded else None, weight, bias))
    for path, each in uses.items():
        _unfold(module, path, each, state)


def _unfold(module: Module, path: str, uses: list[tuple[str | None, Tensor, Any]], state: Tensors) -> None:
    """Find a convolution, and a norm for each of its uses, that fold to the stored weights."""
    # A use with no norm shows the layer as it was. Failing that, any multiple of each filter serves.
    _, weight, bias = min(uses, key=lambda use: (use[0] is not None, -int(use[1].flatten(1).any(1).sum())))
    weight = state.setdefault(f"{path}.weight", weight)
    has_bias = module.get_submodule(path).bias is not None
    bias = state.setdefault(f"{path}.bias", bias) if has_bias else None
    for name, folded_weight, folded_bias in uses:
        if name is None:
            continue
        norm: Any = module.get_submodule(name)
        filters, wanted = (x.flatten(1).double() for x in (weight, folded_weight))
        scale = ((filters * wanted).sum(1) / filters.square().sum(1)).nan_to_num(1)
        mean = torch.zeros_like(scale) if bias is None else bias.double()
        statistics = {"running_mean": mean, "running_var": torch.full_like(scale, 1 - norm.eps)}
        if norm.affine:
            statistics |= {"weight": scale, "bias": folded_bias}
        else:
            statistics = {"running_mean": mean - folded_bias / scale, "running_var": scale**-2 - norm.eps}
        for key, x in norm.state_dict().items():
            state.setdefault(f"{name}.{key}", statistics.get(key, x).to(weight.device, x.dtype))

        found = [state.get(f"{name}.{key}") for key in ("running_mean", "running_var", "weight", "bias")]
        tolerance = 8 * torch.finfo(weight.dtype).eps
        sources: list[Any] = [weight, bias, *found]
        step = Norm(tuple(map(Source, range(2, 6))), norm.eps, is_layer=True)
        folded = Chain(Source(1), (), (step,)).folded(sources)
        for got, want in zip(folded or (None, None), (folded_weight, folded_bias), strict=True):
            if got is None or (got - want).abs().max() > tolerance * (1 + want.abs().max()):
                raise RuntimeError(
                    f"this state dict holds {path} folded with {name}, which other layers share, so they cannot be "
                    "told apart; load the original model's state dict instead"
                )


def _split_linears(module: Module, graph: fx.Graph, state: Tensors) -> None:
    """The modules that are not entered hide some sums, so only the order of the numbered names is as it was."""
    sums = {}
    for node in graph.nodes:
        terms = sorted(x for x in node.all_input_nodes if len(x.users) == 1 and _layer(module, x, torch.nn.Linear))
        widths = {_layer(module, x, torch.nn.Linear).out_features for x in terms}
        if re.fullmatch(r"i?add_*\d*", node.name) and len(terms) == 2 and len(widths) == 1 and not node.kwargs:
            sums[node.name] = terms
    stored = [key.removesuffix("_fused.w0") for key in state if key.endswith("_fused.w0")]
    if len(stored) != len(sums):
        return
    for old, new in zip(sorted(stored, key=_numbered), sorted(sums, key=_numbered), strict=True):
        for index, term in enumerate(sums[new]):
            for short, name in ("w", "weight"), ("b", "bias"):
                if (x := state.pop(f"{old}_fused.{short}{index}", None)) is not None:
                    state[f"{term.target}.{name}"] = x


def _numbered(name: str) -> tuple[str, int]:
    stem, _, number = name.rpartition("_")
    return (stem, int(number)) if number.isdigit() else (name, 0)
