"""Rewrites a torch model to use this package's operators.

The result is a copy with the original's classes, names and tensors. Only the `forward`s differ.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .forward import OptimizedForward, attach, has_hooks, refresh_weights
from .layers import mark
from .migration import migrate_state_dict
from .report import device_lines, plan_lines
from .tracing import is_layer

Module = torch.nn.Module


def optimize(module: Module, verbose: bool = False) -> Module:
    """A frozen copy in evaluation mode. What cannot be proved equal is left alone. `verbose` prints what was done."""
    if not isinstance(module, Module):
        raise TypeError(f"optimize takes a torch.nn.Module, got {type(module).__name__}")
    with torch.inference_mode(False), _CopyingComputedTensors():
        result = copy.deepcopy(module)
    result.eval()
    for parameter in result.parameters():
        if not torch.nn.parameter.is_lazy(parameter):
            parameter.requires_grad_(False)
    for each in result.modules():
        if not is_layer(each):
            attach(each)
    paths = {each: path for path, each in result.named_modules()}
    notes = list(_planned(result, paths, set()))
    _mark_fused_layers(result)
    result._register_load_state_dict_pre_hook(migrate_state_dict, with_module=True)
    result.register_load_state_dict_post_hook(refresh_weights)
    if verbose:
        print("\n".join([*notes, *device_lines(result)]) if notes else "nothing to rewrite")
    return result


class _CopyingComputedTensors(TorchFunctionMode):
    """torch refuses to copy a tensor that was computed with gradients, such as a pruned weight."""

    def __torch_function__(self, function: Callable, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__ and not arguments[0].is_leaf:
            return arguments[0].detach().clone()
        return function(*arguments, **(named or {}))


def _planned(module: Module, paths: dict[Module, str], seen: set[Module]) -> Iterator[str]:
    """Plan each `forward` that a call will reach, and give the report's lines."""
    if module in seen:
        return
    seen.add(module)
    name = paths[module] or "the model"
    if forward := attach(module):
        plan = forward.replan()
        yield from plan_lines(plan, paths)
        if plan.obstacle is None:
            return
        for step in plan.steps:
            is_run = isinstance(step, OptimizedForward)
            yield from plan_lines(step.replan(), paths) if is_run else _planned(step, paths, seen)
        if plan.steps:
            return
        in_callee = f" in its call of {paths[plan.callee]}" if plan.callee in paths else ""
        yield f"{name}: left alone, as {plan.obstacle}{in_callee}"
    elif has_hooks(module):
        yield f"{name}: left alone, as it has hooks"
    for child in module.children():
        yield from _planned(child, paths, seen)


def _mark_fused_layers(module: Module) -> None:
    """Only where one graph is the whole model, and no `train` of its own may search it for a class."""
    forward = attach(module)
    if forward and forward.plan and all(type(each).train is Module.train for each in module.modules()):
        layers = [part for change in forward.plan.changes for part in change.parts if isinstance(part, Module)]
        own = {*module.modules()}
        mark(layer for layer in layers if layer in own)
        if layers:
            forward.replan()
