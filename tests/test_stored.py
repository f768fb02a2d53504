"""What the first release stored still opens, and gives the results that it gave then."""

import copy
import io
from pathlib import Path

import pytest
import torch

import tflite_gpu_ops as tgo

from .stored.cases import CASES
from .support import networks

FOLDER = Path(__file__).with_name("stored") / "format_1"
NAMES = *CASES, "model", "model_with_state", "to_torch"


@torch.no_grad()
def assert_as_stored(module, name):
    inputs, want = torch.load(FOLDER / "calls.pt")[name]
    torch.testing.assert_close(module(*inputs), want, check_device=False)


def opened(name):
    return torch.load(FOLDER / f"{name}.module.pt", weights_only=False)


def receiver(name):
    """A module that today's code makes as the stored one was made, with other weights."""
    if name in CASES:
        torch.manual_seed(1)
        return CASES[name][0]()
    if name != "to_torch":
        return tgo.load(networks.halving(2))
    network = tgo.to_torch(opened("model"))
    for parameter in network.parameters():
        torch.nn.init.zeros_(parameter)
    return network


def stored_again(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("name", NAMES)
def test_a_pickle_opens_and_can_be_copied_and_stored_again(name):
    module = opened(name)
    for each in module, copy.deepcopy(module), stored_again(module):
        assert_as_stored(each, name)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("make", [receiver, opened])
def test_a_state_dict_loads(name, make):
    module = make(name)
    module.load_state_dict(torch.load(FOLDER / f"{name}.state.pt", weights_only=True))
    heir = receiver(name)
    heir.load_state_dict(module.state_dict())
    assert_as_stored(module, name)
    if name != "optimized_shared_convolution":  # its plain tensor was in a state dict only by way of torch.fx
        assert_as_stored(heir, name)


def test_an_exported_program_calls_each_operator():
    with tgo.ops.recorded_kernels() as ran:
        program = torch.export.load(FOLDER / "operators.pt2")
        assert_as_stored(program.module(), "operators")
    called = {str(node.target).split(".")[1] for node in program.graph.nodes if "tflite_gpu." in str(node.target)}
    assert called == {"bmm", "cat", "conv2d", "fc_fc_add", "fc_fc_add_int8", "quantized_gemm", "softmax"}
    assert len(ran) == len(called)
