"""Records a `forward` as a graph, and shows on the way that it touches no state.

The code runs with stand-ins for `self`, its globals and its closure. Through those it reaches only constants, which
are guarded, tensors and operators, which are recorded, and more code, which is run in the same way. So a trace changes
nothing, not even in torch, and may be made during a call.
"""

import builtins
import collections
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.immutable_collections import immutable_dict, immutable_list

from ... import nn
from . import admission
from .guards import MISSING, Guards, is_constant
from .layers import kind_of
from .symbols import Recording, Symbol, Untraceable, is_size, refuse

Module = torch.nn.Module


class HasHooks(Untraceable):
    def __init__(self, hooks: dict) -> None:
        super().__init__("it has hooks")
        self.hooks = hooks


class ClassForward:
    """A `forward` on an instance that computes what the class's does."""


def is_layer(module: Module) -> bool:
    """Layers are torch's and ours. They stay calls, and keep what state they have in tensors."""
    is_torchs = kind_of(module).__module__.startswith("torch.nn.modules.") and kind_of(module) is not Module
    is_container = kind_of(module).__module__ == torch.nn.Sequential.__module__
    return (is_torchs and not is_container) or (isinstance(module, nn._Frozen) and not module._modules)


class Tracer:
    def __init__(self, root: Module) -> None:
        self.root = root
        self.recording = Recording()
        self.guards = Guards()
        self.callee: Module | None = None  # the submodule that the root's own code is in a call of
        self._stand_ins: dict[int, tuple[Any, Any]] = {}

    def trace(self) -> int:
        """Gives the number of arguments, which are those that have no default."""
        parameters = list(inspect.signature(type(self.root).forward).parameters.values())[1:]
        required = [x for x in parameters if x.default is x.empty]
        if any(x.kind not in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD) for x in required):
            raise Untraceable("its arguments are not plain tensors")
        arguments = [self.recording.record("placeholder", f"x{index}") for index in range(len(required))]
        self.recording.finish(self._forward(self.root, *arguments))
        return len(arguments)

    def call(self, module: Module, /, *arguments: Any, **named: Any) -> Any:
        outer = self.callee
        self.callee = module if outer is None else outer
        for each in module.modules() if is_layer(module) else [module]:
            self._check_call(each)
        result = self._forward(module, *arguments, **named)
        self.callee = outer
        return result

    def attribute(self, owner: Any, name: str) -> Any:
        """Of a torch module, a Python module or a class."""
        if isinstance(owner, Module) and name not in vars(owner):
            inherited = next((vars(kind)[name] for kind in type(owner).__mro__ if name in vars(kind)), None)
            if type(inherited) is property:
                return self.admit(self.guards.attribute(type(owner), name).fget)(self.admit(owner))
            if hasattr(inherited, "__get__") and not isinstance(inherited, types.FunctionType | staticmethod):
                raise Untraceable(f"it computes {name} in a way that may have state")
        value = self.guards.attribute(owner, name)
        if value is MISSING:
            raise AttributeError(f"it lacks {name}")
        if isinstance(value, ClassForward):
            return functools.partial(self._forward, owner)
        if isinstance(owner, Module) and isinstance(value, torch.Tensor):
            return self.recording.record(
                "call_function", getattr, self.recording.record("get_attr", self.recording.name_of(owner)), name
            )
        return self.admit(value)

    def admit(self, value: Any) -> Any:
        """What traced code gets in place of `value`."""
        if is_constant(value):
            return value
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = value, self._stand_in(value)
        return self._stand_ins[id(value)][1]

    def container_method(self, module: Module, name: str, *arguments: Any) -> Any:
        """torch's own containers look at types, but only to serve their items."""
        method = getattr(type(module), name, None)
        if getattr(method, "__module__", None) != torch.nn.Sequential.__module__:
            return self.attribute(module, name)(*arguments)
        self.guards.contents(self.guards.attribute(module, "_modules"))
        self.guards.contents(module._parameters)
        result = getattr(module, name)(*arguments)
        return map(self.admit, result) if name == "__iter__" else self.admit(result)

    def _check_call(self, module: Module) -> None:
        forward_hooks = [self.guards.attribute(module, name) for name in ("_forward_pre_hooks", "_forward_hooks")]
        for hooks in *forward_hooks, module._backward_pre_hooks, module._backward_hooks:
            if hooks:
                raise HasHooks(hooks)
            self.guards.contents(hooks)
        forward = self.guards.entry(vars(module), "forward")
        has_plain_call = type(module).__call__ is Module.__call__ or isinstance(module, fx.GraphModule)
        if not (has_plain_call and (forward is MISSING or isinstance(forward, ClassForward))):
            raise Untraceable("its call is replaced")

    def _forward(self, module: Module, /, *arguments: Any, **named: Any) -> Any:
        if not is_layer(module):
            forward = self.guards.attribute(type(module), "forward")
            return self.admit(forward)(self.admit(module), *arguments, **named)
        if not all(is_layer(x) or type(x) is torch.nn.ModuleList for x in module.modules()):
            raise Untraceable("it holds modules that are not torch's")
        self.guards.attribute(module, "__class__")
        # A symbol cannot say that it is None.
        if any(x is None for x in arguments[:1]):
            raise Untraceable("it gives None to a layer")
        result: Any = self.recording.record("call_module", self.recording.name_of(module), *arguments, **named)
        if isinstance(module, torch.nn.MultiheadAttention):
            needs_weights = arguments[4] if len(arguments) > 4 else named.get("need_weights", True)
            return result[0], result[1] if needs_weights else None
        return result

    def _stand_in(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Module):
            if (kind.__getattr__, kind.__getattribute__) != (Module.__getattr__, object.__getattribute__):
                raise Untraceable("it computes attributes in a way that may have state")
            self.guards.attribute(value, "__class__")
            return _ModuleView(self, value)
        if isinstance(value, torch.Tensor):
            return self.recording.record("get_attr", self.recording.name_of(value))
        if admission.is_operator(value):
            return functools.partial(self.recording.record, "call_function", value)
        if admission.is_math(value):
            return functools.partial(self._math, value)
        if admission.is_pure_builtin(value):
            return value
        if isinstance(value, types.ModuleType | type):
            return _View(self, value)
        if kind is types.FunctionType:
            return (lambda *_: False) if admission.is_inert(value) else self._confined(value)
        if kind is types.MethodType:
            return functools.partial(self.admit(value.__func__), self.admit(value.__self__))
        if kind is tuple:
            return tuple(map(self.admit, value))
        if kind is list:
            self.guards.contents(value)
            return immutable_list(map(self.admit, value))
        if kind in (dict, collections.OrderedDict) and all(map(is_constant, value)):
            self.guards.contents(value)
            return immutable_dict({key: self.admit(item) for key, item in value.items()})
        raise Untraceable(f"it uses {getattr(value, '__name__', f'a {kind.__name__}')}, which may have state")

    def _confined(self, function: types.FunctionType) -> Callable[..., Any]:
        if objection := admission.objection_to(function.__code__):
            raise Untraceable(objection)
        cells = (self.guards.attribute(cell, "cell_contents") for cell in function.__closure__ or ())
        closure = tuple(types.CellType(self.admit(value)) for value in cells)
        scope = _Globals(self, function.__globals__)
        copy = types.FunctionType(function.__code__, scope, None, self.admit(function.__defaults__), closure)
        copy.__kwdefaults__ = self.admit(function.__kwdefaults__)
        return lambda *arguments, **named: copy(*arguments, **named)

    def _math(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if is_constant(arguments):
            return function(*arguments)
        return self.recording.record("call_function", function, *arguments)


class _Globals(dict):
    def __init__(self, tracer: Tracer, real: dict[str, Any]) -> None:
        self._tracer = tracer
        self._real = real

    def __missing__(self, name: str) -> Any:
        value = self._tracer.guards.entry(self._real, name)
        if value is not MISSING:
            return self._tracer.admit(value)
        if name in ("max", "min"):
            return functools.partial(_extreme, self._tracer.recording, getattr(builtins, name))
        if name in admission.BUILTINS:
            return getattr(builtins, name)
        if name in _BUILTINS:
            return _BUILTINS[name]
        raise Untraceable("it looks at types" if name in admission.TYPE_CHECKS else f"it uses {name}")


class _View:
    """A Python module or a class, to read from."""

    def __init__(self, tracer: Tracer, real: Any) -> None:
        self.parts = tracer, real

    def __getattribute__(self, name: str) -> Any:
        tracer, real = _parts(self)
        return type(self) if name == "__class__" else tracer.attribute(real, name)

    __call__: Callable[..., Any] = refuse("it makes objects, which may have state")
    __repr__ = __format__ = refuse("it looks at types")


class _ModuleView(_View):
    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        tracer, real = _parts(self)
        return tracer.call(real, *arguments, **named)

    def __bool__(self) -> bool:
        kind = type(_parts(self)[1])
        if hasattr(kind, "__bool__"):
            return self.__bool__()
        return not hasattr(kind, "__len__") or len(self) > 0


def _container_method(name: str) -> Callable[..., Any]:
    def method(view: _ModuleView, *arguments: Any) -> Any:
        tracer, real = _parts(view)
        return tracer.container_method(real, name, *arguments)

    return method


for _name in "__iter__", "__len__", "__getitem__", "__contains__":
    setattr(_ModuleView, _name, _container_method(_name))


class _SuperView:
    """What `super` gives in traced code. The real one would hand out methods that see their real globals."""

    def __init__(self, *arguments: _View) -> None:
        if not arguments:
            caller = sys._getframe(1)
            arguments = caller.f_locals["__class__"], caller.f_locals[caller.f_code.co_varnames[0]]
        (tracer, kind), (_, instance) = map(_parts, arguments)
        self.parts = tracer, super(kind, instance)

    def __getattribute__(self, name: str) -> Any:
        tracer, real = _parts(self)
        method = inspect.getattr_static(real.__self_class__, name)
        if not isinstance(method, types.FunctionType):
            raise Untraceable(f"it computes {name} in a way that may have state")
        return tracer.admit(getattr(real, name))


def _parts(view: Any) -> tuple[Tracer, Any]:
    return object.__getattribute__(view, "parts")


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    if default and not isinstance(owner, _View):
        raise Untraceable("it looks at types")
    return getattr(owner, name, *default)


def _hasattr(owner: Any, name: str) -> bool:
    return _getattr(owner, name, MISSING) is not MISSING


def _isinstance(value: Any, kinds: Any) -> bool:
    """Only of values whose type no later call or edit can change unseen."""
    if type(kinds) is tuple:
        return any(_isinstance(value, kind) for kind in kinds)
    kind = _parts(kinds)[1] if type(kinds) is _View else kinds
    if type(value) is Symbol and is_size(value) and kind is torch.Tensor:
        return False
    if (is_constant(value) or type(value) in (tuple, list)) and isinstance(kind, type):
        return isinstance(value, kind)
    raise Untraceable("it looks at types")


def _extreme(recording: Recording, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """`max` and `min` of sizes are recorded, since comparing those would end the trace."""
    if len(arguments) > 1 and not named and any(type(x) is Symbol for x in arguments):
        return recording.record("call_function", function, *arguments)
    return function(*arguments, **named)


_BUILTINS = {"getattr": _getattr, "hasattr": _hasattr, "isinstance": _isinstance, "super": _SuperView}
