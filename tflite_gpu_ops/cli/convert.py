"""The `convert` command."""

import argparse
import sys

from ..convert.to_torch.network import network_of
from ..runtime.model import Model
from ..tools.export import check_export, export
from .options import limits_of
from .printing import printable


def main(options: argparse.Namespace) -> None:
    paths = check_export(options.output, options.model)
    outputs = options.outputs and [int(name) if name.isdecimal() else name for name in options.outputs]
    model = Model(
        options.model, backend="reference", limits=limits_of(options), signature=options.signature, outputs=outputs
    )
    network = network_of(model, options.shape, options.nchw)
    export(network, options.output)
    takes = (f"{x.dtype}[{', '.join(map(str, ('N', *network.sample_shape(x))))}]" for x in network.graph.inputs)
    print(f"saved {' with '.join(map(printable, paths))}, which takes {' and '.join(takes)}", file=sys.stderr)
