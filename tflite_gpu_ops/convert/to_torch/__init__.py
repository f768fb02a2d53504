"""From a .tflite file to a float module that needs only torch."""

from collections.abc import Sequence

import torch

from ...importer.cutting import Outputs
from ...limits import Limits
from ...runtime.model import Model, Source, runner_of
from .interface import module_of
from .network import network_of


def to_torch(
    source: Source | Model,
    *,
    shapes: Sequence[Sequence[int]] | None = None,
    limits: Limits | None = None,
    outputs: Outputs | None = None,
    signature: str | None = None,
    nchw: bool = False,
) -> torch.fx.GraphModule:
    """A float32 module of plain torch operators and Parameters, which takes real values in the file's layout.

    It batches as a Model does. Other dynamic axes are fixed: at the file's sizes, or at `shapes`, one for each input.
    `outputs` and `signature` are as for `load`. With `nchw`, it takes and gives images with their channels first.
    """
    if not isinstance(source, Model):
        source = Model(source, backend="reference", limits=limits, signature=signature, outputs=outputs)
    elif outputs is not None or signature is not None:
        content, own = runner_of(source).content, runner_of(source).options
        signature = own.signature if signature is None else signature
        outputs = own.outputs if outputs is None and signature == own.signature else outputs
        source = Model(content, backend="reference", limits=own.limits, signature=signature, outputs=outputs)
    return module_of(network_of(source, shapes, nchw)).eval()
