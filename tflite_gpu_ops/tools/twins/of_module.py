"""A torch module as a twin. It is traced on one sample, and each operation then runs under vmap."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from .graph import AnotherNetworkError, Node, Twin, Weights, input_orders, permuted

_aten = torch.ops.aten
_KINDS = {
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"), "MUL"),
    **dict.fromkeys(("view", "_unsafe_view", "clone", "alias", "detach", "squeeze", "unsqueeze"), "RESHAPE"),
    **{name: name.upper() for name in ("add", "sub", "mul", "div", "gelu", "leaky_relu", "mean")},
    **dict.fromkeys(("permute", "t", "transpose"), "TRANSPOSE"),
    **dict.fromkeys(("clamp", "clamp_max", "clamp_min", "hardtanh", "relu"), "RELU"),
    "_prelu_kernel": "PRELU",
    "_softmax": "SOFTMAX",
    "avg_pool2d": "AVERAGE_POOL_2D",
    "embedding": "EMBEDDING_LOOKUP",
    "max_pool2d_with_indices": "MAX_POOL_2D",
    "upsample_bilinear2d": "RESIZE_BILINEAR",
    "upsample_nearest2d": "RESIZE_NEAREST_NEIGHBOR",
}
# A converter folds this one's shift into the layer in front.
_DECOMPOSED: dict[Any, Callable] = {_aten.hardsigmoid.default: lambda x: (x + 3).clamp(0, 6) / 6}
# Strides were those of the trace, so a view may have to copy.
_REPLACED: dict[Any, Any] = dict.fromkeys((_aten.view.default, _aten._unsafe_view.default), _aten.reshape.default)


def twin_of_module(module: torch.nn.Module, sample: Sequence[torch.Tensor], device: torch.device) -> Twin:
    failures = []
    for orders in input_orders(x.shape for x in sample):
        try:
            traced = _traced(module, [x.permute(order).contiguous() for x, order in zip(sample, orders, strict=True)])
            break
        except Exception as error:  # the user's code may raise anything
            failures.append(error)
    else:
        shapes, reason = [list(x.shape) for x in sample], str(failures[0]).strip().partition("\n")[0]
        if "tracing tensor" in "".join(map(str, failures)):
            raise ValueError("the float twin branches on its data, so it cannot be traced") from failures[0]
        raise AnotherNetworkError(f"it fails on inputs of the shapes {shapes}: {reason}") from failures[0]
    constants: dict[fx.Node, Any] = {}
    nodes = []
    for node in traced.graph.nodes:
        if node.op == "get_attr":
            constants[node] = operator.attrgetter(node.target)(traced).detach().to(device)
        elif node.op == "call_function" and constants.keys() >= {*node.all_input_nodes}:
            constants[node] = _called(node, constants, device)
        elif node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor):
            nodes.append(_node(node, constants, device))
    outputs = [x for x in traced.graph.output_node().all_input_nodes if x not in constants]

    def arrange(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [permuted(x, order).contiguous() for x, order in zip(inputs, orders, strict=True)]

    return Twin(traced.graph.find_nodes(op="placeholder"), nodes, outputs, arrange)


def _traced(module: torch.nn.Module, inputs: list[torch.Tensor]) -> fx.GraphModule:
    state = dict((*module.named_parameters(), *module.named_buffers()))
    device = next((x.device for x in state.values()), inputs[0].device)
    floats = {name: x.float() for name, x in state.items() if x.is_floating_point() and x.dtype != torch.float32}

    def forward(*xs: torch.Tensor) -> list[torch.Tensor]:
        result = torch.func.functional_call(module, floats, xs) if floats else module(*xs)
        return [y for y in pytree.tree_leaves(result) if isinstance(y, torch.Tensor)]

    with _evaluating(module), sdpa_kernel(SDPBackend.MATH), torch.inference_mode(False), torch.no_grad():
        return make_fx(torch.func.functionalize(forward), _DECOMPOSED)(*(x.to(device, copy=True) for x in inputs))


@contextlib.contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    """In eval mode, which an exported module has no method for, and without operators that only one device has."""
    with contextlib.ExitStack() as stack:
        for owner, flag in (torch.backends.cudnn, "enabled"), *((each, "training") for each in module.modules()):
            stack.callback(setattr, owner, flag, getattr(owner, flag))
            setattr(owner, flag, False)
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


def _called(node: fx.Node, values: dict[fx.Node, Any], device: torch.device) -> Any:
    arguments: Any = fx.node.map_arg(node.args, values.__getitem__)
    keywords: Any = fx.node.map_arg(node.kwargs, values.__getitem__)
    if node.target is _aten.as_strided.default and list(arguments[0].shape) == list(arguments[1]):
        return arguments[0]  # adaptive pooling ends so, to call its result channels-last
    function: Callable = _REPLACED.get(node.target, node.target)
    return function(*arguments, **{name: device if name == "device" else x for name, x in keywords.items()})


def _node(result: fx.Node, constants: dict[fx.Node, Any], device: torch.device) -> Node:
    """An operation with several results has a node for each that is read."""
    call, position = result.args if result.target is operator.getitem else (result, None)
    assert isinstance(call, fx.Node)
    inputs = tuple(x for x in call.all_input_nodes if x not in constants)
    own = {x: constants[x] for x in call.all_input_nodes if x in constants}

    def run(*xs: torch.Tensor) -> tuple[torch.Tensor]:
        y = _called(call, own | dict(zip(inputs, xs, strict=True)), device)
        return (y if position is None else y[position],)

    name = getattr(call.target, "__name__", "").partition(".")[0]
    weights = _weights(name, [own.get(x) if isinstance(x, fx.Node) else x for x in call.args]) if own else None
    return Node(_KINDS.get(name, name), inputs, (result,), torch.vmap(run), weights if len(inputs) == 1 else None)


def _weights(name: str, arguments: list[Any]) -> Weights | None:
    """Arguments that depend on the inputs are None."""
    bias = None
    if name == "convolution" and arguments[1] is not None:
        _, filters, bias, *_, is_transposed, _, groups = arguments
        if is_transposed:
            filters = filters.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        matrix, axis = filters.movedim(1, -1).flatten(1), 1 - filters.dim()
    elif name in ("mm", "bmm", "addmm"):
        *added, left, right = arguments
        if left is None and right is None:
            return None
        matrix, axis = (right.mT, -1) if left is None else (left, -2)
        if matrix.dim() == 3:
            matrix = matrix[0] if matrix.stride(0) == 0 else matrix.transpose(0, 1).flatten(1)
        bias = added[0].flatten() if added and added[0] is not None and added[0].numel() == len(matrix) else None
    else:
        return None
    return Weights(matrix, matrix.new_zeros(len(matrix)) if bias is None else bias, axis)
