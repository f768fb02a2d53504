"""Stores each kind of module with the version that is imported: `python -m tests.stored.make FOLDER`.

A folder stands for what users hold, so it is written once, by a released version, and never again.
"""

import sys
from pathlib import Path

import torch

import tflite_gpu_ops as tgo

from ..support import networks
from ..test_state import accumulator
from .cases import CASES, EveryOperator, images


def store(path, module, inputs):
    torch.save(module, path.with_suffix(".module.pt"))
    torch.save(module.state_dict(), path.with_suffix(".state.pt"))
    return inputs, module(*inputs)


@torch.no_grad()
def main(folder):
    folder.mkdir()
    torch.manual_seed(0)
    calls = {name: store(folder / name, make(), inputs()) for name, (make, inputs) in CASES.items()}

    model = tgo.load(networks.classifier(size=3, channels=4), arithmetic="xnnpack")
    calls["model"] = store(folder / "model", model, (torch.randint(-128, 128, (2, 3, 3, 3), dtype=torch.int8),))
    calls["to_torch"] = store(folder / "to_torch", tgo.to_torch(model), (torch.randn(2, 3, 3, 3),))

    stateful = accumulator()
    inputs = torch.randn(3, 2), torch.ones(1, dtype=torch.int32)
    stateful(*inputs)
    calls["model_with_state"] = store(folder / "model_with_state", stateful, inputs)

    module = EveryOperator()
    inputs = images()
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, folder / "operators.pt2")
    calls["operators"] = inputs, module(*inputs)
    torch.save(calls, folder / "calls.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
