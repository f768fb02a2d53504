"""The `forward` of an optimized module: a rewritten graph while that is valid, and otherwise the module's own code."""

import itertools
import sys
import types
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn.modules import module as modules

from . import costs
from .convolution import Conv2d
from .guards import Guards
from .layers import kind_of, unmark
from .patterns import Change, Left, Rewriter
from .tracing import ClassForward, HasHooks, Tracer, is_layer

Module = torch.nn.Module

_EAGER_RETRACES = 16  # after this many, a module that keeps changing is traced ever more seldom
_REPLACED_LAYERS = torch.nn.Conv2d, torch.nn.Softmax


class Plan(NamedTuple):
    guards: Guards
    function: Callable[..., Any] | None = None
    arity: int = 1
    changes: Sequence[Change] = ()
    left: Sequence[Left] = ()
    obstacle: str | None = None  # why there is no graph
    callee: Module | None = None  # the submodule that holds the obstacle, if one does
    steps: Sequence[Any] = ()  # of a Sequential with an obstacle: the children that hold one, and forwards between


class OptimizedForward(ClassForward):
    """It is an attribute of its module, which so keeps its class, hooks and state. Only that link is ever stored."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.plan: Plan | None = None
        self._is_layer = is_layer(module)  # which has nothing to fold
        self._misses = 0
        self._has_released_layers = False
        self._key = uuid.uuid4().hex
        _by_key[self._key] = self

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        is_compiled = torch.compiler.is_dynamo_compiling()
        if not is_compiled and (copy := self._shallow_copy_in(sys._getframe(1))) is not None:
            return type(copy).forward(copy, *arguments, **named)
        if self._is_layer and not (arguments and costs.may_run_ours(arguments[0])):
            return type(self.module).forward(self.module, *arguments, **named)
        if not (named or _is_watched()) and all(isinstance(x, torch.Tensor) for x in arguments):
            plan = self._plan_for_compiler() if is_compiled else self.current_plan()
            if plan is not None and plan.function is not None and len(arguments) == plan.arity:
                return plan.function(*arguments)
        if not (is_compiled or torch.jit.is_tracing()):  # the tracer checks that the layers keep their classes
            self._release_layers()
        return type(self.module).forward(self.module, *arguments, **named)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this."""
        return types.MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> types.CodeType:
        """torch.export reads this."""
        return type(self.module).forward.__code__

    def __reduce__(self) -> tuple:
        return type(self), (self.module,)

    def current_plan(self) -> Plan | None:
        if self.plan is not None and self.plan.guards.hold():
            return self.plan
        self._misses += 1
        if self._misses > _EAGER_RETRACES and self._misses.bit_count() > 1:
            return None
        return self.replan()

    def replan(self) -> Plan:
        self.plan = plan = _plan(self.module)
        if plan.obstacle and not plan.steps:
            self._has_released_layers = False
            self._release_layers()
        return plan

    def _shallow_copy_in(self, caller: types.FrameType) -> Module | None:
        """`copy.copy` and DataParallel give this object to another module. Only torch's frame tells which calls."""
        module = caller.f_locals.get("self") if caller.f_globals is vars(modules) else None
        is_copy = isinstance(module, Module) and module is not self.module and vars(module).get("forward") is self
        return module if is_copy else None

    def _plan_for_compiler(self) -> Plan | None:
        plan = self.plan if _has_current_plan(self._key) else None
        return plan if plan is not None and plan.guards.hold_for_compiler() else None

    def _release_layers(self) -> None:
        """The module's own code is about to call its layers, and may look at their types."""
        if not self._has_released_layers:
            self._has_released_layers = True
            unmark(self.module.modules())
            for layer in _own_children(self.module):
                if is_layer(layer):
                    attach(layer)


_by_key: weakref.WeakValueDictionary[str, OptimizedForward] = weakref.WeakValueDictionary()


def _is_watched() -> bool:
    """By global hooks, or by `torch.jit.trace`, under which sizes are tensors."""
    return len(modules._global_forward_hooks) + len(modules._global_forward_pre_hooks) > 0 or torch.jit.is_tracing()


def _has_current_plan(key: str) -> bool:
    return _by_key[key].current_plan() is not None


# torch.compile runs it instead of tracing it. This is `assume_constant_result`, without importing the compiler.
_has_current_plan._dynamo_marked_constant = True  # type: ignore[attr-defined]


def attach(module: Module) -> OptimizedForward | None:
    """Give the module an optimized `forward`, if it can gain from one."""
    if isinstance(forward := vars(module).get("forward"), OptimizedForward):
        return forward
    if "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule) or not _has_forward(module):
        return None
    if is_layer(module) and (kind_of(module) not in _REPLACED_LAYERS or has_hooks(module)):
        return None
    if isinstance(module, fx.GraphModule):
        # Each has a class of its own. Its copies are built anew from its graph, and would lack the attribute.
        type(module).__reduce__ = _reduce_graph_module  # type: ignore[method-assign, assignment]
        type(module).__deepcopy__ = _copy_graph_module  # type: ignore[method-assign, assignment]
    forward = vars(module)["forward"] = OptimizedForward(module)
    return forward


def refresh_weights(module: Module, *_: Any) -> None:
    """A hook after `load_state_dict`, which pickles name. A captured graph's replay would miss the change."""
    forwards = [vars(each).get("forward") for each in module.modules()]
    for forward in forwards:
        if isinstance(forward, OptimizedForward) and forward.plan and forward.plan.guards.hold():
            forwards += forward.plan.steps
            for change in forward.plan.changes:
                if isinstance(change.replacement, Conv2d):
                    change.replacement.refresh()


def has_hooks(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _has_forward(module: Module) -> bool:
    return isinstance(type(module).forward, types.FunctionType) and type(module).forward is not Module.forward


def _own_children(module: Module) -> list[Module]:
    """Also those in lists and dicts of modules."""
    return [x for child in module.children() for x in ([child] if _has_forward(child) else _own_children(child))]


def _plan(module: Module) -> Plan:
    tracer = Tracer(module)
    try:
        arity = tracer.trace()
    except Exception as error:  # whatever the code makes of a stand-in
        guards = Guards()
        guards.contents(module._modules)
        if isinstance(error, HasHooks):
            guards.contents(error.hooks)
        steps = _steps(module)
        function = _in_turn(steps) if steps else None
        obstacle = str(error).partition("\n")[0] or type(error).__name__
        return Plan(guards, function, obstacle=obstacle, callee=tracer.callee, steps=steps)
    rewriter = Rewriter(tracer.recording, tracer.guards)
    rewriter.rewrite()
    if not rewriter.changes:
        return Plan(Guards(), left=rewriter.left)
    return Plan(tracer.guards, tracer.recording.function(), arity, rewriter.changes, rewriter.left)


def _steps(module: Module) -> list[Any]:
    """A Sequential has no state of its own, so each run of children between the obstacles is still one graph."""
    if any(
        getattr(type(module), name, None) is not getattr(torch.nn.Sequential, name) for name in ("forward", "__iter__")
    ):
        return []
    steps: list[Any] = []
    for is_traceable, run in itertools.groupby(module._modules.values(), _is_traceable):
        children: list[Any] = list(run)
        steps += [OptimizedForward(torch.nn.Sequential(*children))] if is_traceable else children
    is_split = not all(isinstance(step, OptimizedForward) for step in steps)
    return steps if is_split else []


def _is_traceable(child: Any) -> bool:
    try:
        Tracer(torch.nn.Sequential(child)).trace()
    except Exception:
        return False
    return True


def _in_turn(steps: Sequence[Callable[[Any], Any]]) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        for step in steps:
            x = step(x)
        return x

    return function


def _reduce_graph_module(module: fx.GraphModule) -> tuple:
    rebuild, (body, *others) = fx.GraphModule.__reduce__(module)
    del body["forward"], body["_load_state_dict_pre_hooks"]  # they lead back to the module, without end
    return rebuilt_graph_module, (rebuild, body, *others)


def _copy_graph_module(module: fx.GraphModule, memo: dict) -> Module:
    return rebuilt_graph_module(fx.GraphModule.__deepcopy__, module, memo)


def rebuilt_graph_module(rebuild: Callable[..., Module], *arguments: Any) -> Module:
    """Pickles name this function."""
    module = rebuild(*arguments)
    attach(module)
    return module
