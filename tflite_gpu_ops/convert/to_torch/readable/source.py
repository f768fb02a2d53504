"""Prints a readable module as Python. A file's names reach the code only as identifiers."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from ..network import Network
from .names import distinct, identifier
from .statements import GLOBALS, body_of
from .syntax import call, single, text_of

_TEMPLATE = '''\
"""A network that was converted from a .tflite file. Its weights are in the .safetensors file beside this one."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

WEIGHTS = Path(__file__).with_suffix(".safetensors")


class Network(nn.Module):
    def __init__(self, weights=WEIGHTS):
        super().__init__()
{members}
        self.load_state_dict(load_file(weights))

    def forward(self, {parameters}):
        """
{interface}
        """
{body}
'''
_LAYERS: dict[type, tuple[Sequence[str], Sequence[str]]] = {  # their positional and their named arguments
    nn.Conv2d: (("in_channels", "out_channels"), ("kernel_size", "stride", "padding", "dilation", "groups", "bias")),
    nn.ConvTranspose2d: (
        ("in_channels", "out_channels"),
        ("kernel_size", "stride", "padding", "output_padding", "bias"),
    ),
    nn.Linear: (("in_features", "out_features"), ("bias",)),
    nn.LayerNorm: (("normalized_shape",), ("eps", "elementwise_affine", "bias")),
    nn.RMSNorm: (("normalized_shape",), ("eps", "elementwise_affine")),
    nn.Embedding: (("num_embeddings", "embedding_dim"), ()),
    nn.PReLU: (("num_parameters",), ()),
}


def source_of(module: fx.GraphModule, network: Network) -> str:
    """It defines the class `Network`, whose state dict is the module's."""
    parameters = distinct((identifier(name, "input") for name in network.input_names), GLOBALS)
    results = distinct((identifier(name, "output").lower() for name in network.output_names), (*GLOBALS, *parameters))
    members = (node.target for node in module.graph.nodes if node.op in ("call_module", "get_attr"))
    interface = []
    for title, names, values in (
        ("Args:", parameters, network.graph.inputs),
        ("Returns:", results, network.graph.outputs),
    ):
        shapes = (", ".join(map(str, ("batch", *network.sample_shape(x)))) for x in values)
        lines = (f"    {name}: {x.dtype}[{shape}]" for name, x, shape in zip(names, values, shapes, strict=True))
        interface += [title, *lines]
    source = _TEMPLATE.format(
        members=_indented([_member(str(name), getattr(module, str(name))) for name in members]),
        parameters=", ".join(parameters),
        interface=_indented(interface),
        body=_indented(body_of(module.graph, parameters, results)),
    )
    return source if re.search(r"\bF\.", source) else source.replace("import torch.nn.functional as F\n", "")


def _indented(lines: Sequence[str]) -> str:
    return "\n".join(line and f"        {line}" for line in lines)


def _member(name: str, member: Any) -> str:
    if torch.is_tensor(member):
        named = {} if member.dtype == torch.float32 else {"dtype": member.dtype}
        empty = text_of(call("torch.empty", tuple(member.shape) or ((),), named))
        is_learned = isinstance(member, nn.Parameter)
        return f"self.{name} = nn.Parameter({empty})" if is_learned else f'self.register_buffer("{name}", {empty})'
    positional, optional = _LAYERS[type(member)]
    defaults = inspect.signature(type(member)).parameters
    values = {key: single(getattr(member, key)) for key in (*positional, *optional)}
    if "bias" in values:
        values["bias"] = member.bias is not None or member.weight is None
    named = {key: values[key] for key in optional if values[key] != defaults[key].default}
    return f"self.{name} = {text_of(call(f'nn.{type(member).__name__}', [values[key] for key in positional], named))}"
