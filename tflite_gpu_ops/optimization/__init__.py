"""Rewrites a torch model to use this package's operators."""

import copy

import torch

from .modules import Rewritten, RewrittenSequence
from .patterns import rewrite
from .tracing import checks_types, is_plain_call, traced

_CONTAINERS = torch.nn.ModuleList, torch.nn.ModuleDict


def optimize(module: torch.nn.Module, verbose: bool = False) -> torch.nn.Module:
    """A frozen copy in evaluation mode. What cannot be proved equal is left alone. `verbose` prints what was done."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"optimize takes a torch.nn.Module, got {type(module).__name__}")
    notes: list[str] = []
    with torch.no_grad():
        result = _optimized(copy.deepcopy(module).eval().requires_grad_(False), "", notes)
    if verbose:
        print("\n".join(notes) or "nothing to rewrite")
    return result.graph_module if isinstance(result, Rewritten) and is_plain_call(module) else result


def _optimized(module: torch.nn.Module, path: str, notes: list[str]) -> torch.nn.Module:
    graph_module, opaque = traced(module)
    for name, reason in opaque.items():
        notes.append(f"{path + name or 'the model'}: left alone, as {reason}")
        _optimize_children(module.get_submodule(name), path + name + "." * bool(name), notes)
    if graph_module is None:
        return module
    changes = [path + note for note in rewrite(graph_module)]
    notes += changes
    wrapper = RewrittenSequence if hasattr(module, "__getitem__") else Rewritten
    return wrapper(graph_module, module).eval() if changes else module


def _optimize_children(parent: torch.nn.Module, path: str, notes: list[str], keeps_types: bool = False) -> None:
    keeps_types = keeps_types or checks_types(parent)
    for name, child in list(parent.named_children()):
        if keeps_types or isinstance(child, _CONTAINERS):
            _optimize_children(child, f"{path}{name}.", notes, keeps_types and isinstance(child, _CONTAINERS))
        else:
            setattr(parent, name, _optimized(child, f"{path}{name}.", notes))
