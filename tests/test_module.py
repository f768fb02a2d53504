"""A model among torch's tools for modules: casts, copies, storage and compilers."""

import copy
import gc
import io
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.model import runner_of

from .support import networks
from .support.litert import LiteRT, assert_same

STORED = Path(__file__).with_name("stored")
A, B = torch.tensor([[1.0, 2.0]]), torch.tensor([[0.5, 0.25]])


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: through_a_file(m, weights_only=False)],
)
def test_a_copy_has_the_options_and_results_of_its_original(duplicate):
    content = networks.classifier()
    (x,) = LiteRT(content).random_inputs(np.random.default_rng(0), 2)
    model = tgo.load(content, backend="reference", limits=tgo.Limits(rank=5))
    model(torch.from_numpy(x))
    other = duplicate(model)
    assert runner_of(other).options == runner_of(model).options
    assert_same(other(torch.from_numpy(x)), LiteRT(content).run([x])[0])
    assert len(pickle.dumps(model)) < len(content) + 2000


def test_a_state_dict_carries_the_file():
    source, target = (
        torch.nn.Sequential(tgo.load(c)) for c in (networks.float_sum([1, 2], [1, 2]), networks.classifier())
    )
    target.load_state_dict(through_a_file(source.state_dict(), weights_only=True))
    assert torch.equal(target[0](A, B)[0], A + B)
    with pytest.raises(RuntimeError, match="Missing key"):
        target.load_state_dict({})


def test_a_state_dict_leaves_the_receivers_limits():
    strict = tgo.load(networks.float_sum([1, 2], [1, 2]), limits=tgo.Limits(rank=3))
    with pytest.raises(tgo.ModelError, match="limit of 3"):
        strict.load_state_dict(tgo.load(networks.classifier()).state_dict())
    assert torch.equal(strict(A, B)[0], A + B)
    lenient = tgo.load(networks.classifier())
    lenient.load_state_dict(tgo.load(networks.float_sum([-1], [1]), limits=tgo.Limits(tensor_bytes=8)).state_dict())
    assert lenient(torch.ones(100), torch.ones(1))[0].tolist() == [2] * 100


@pytest.mark.parametrize("way", ["call", "signature", "trace"])
def test_an_input_that_asks_for_a_gradient_is_refused(way):
    model, b = tgo.load(networks.float_sum([1, 2], [1, 2])), B.clone().requires_grad_()
    call = {"call": model, "signature": model.signatures["serving_default"], "trace": model.trace}[way]
    with pytest.raises(RuntimeError, match=r"no gradient, but input 'b'.*to_torch"):
        call(A, b * 2)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no gradient"):
        call(forward_ad.make_dual(A, B), B)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert torch.equal(model(A, b)[0], A + B)


def test_format_1_still_opens():
    model = tgo.load(networks.classifier())
    model.load_state_dict(torch.load(STORED / "state_dict_1.pt"))
    for opened in model, pickle.loads((STORED / "model_1.pickle").read_bytes()):
        assert torch.equal(opened(A, B)[0], A + B)


def test_a_signature_of_format_1_still_opens():
    call = pickle.loads((STORED / "signature_1.pickle").read_bytes())
    assert torch.equal(call(A, b=B)[0], A + B)


def test_a_later_format_is_refused_and_changes_nothing():
    model = tgo.load(networks.float_sum([1, 2], [1, 2]))
    with pytest.raises(tgo.ModelError, match="format 99"):
        model.load_state_dict(tgo.load(networks.classifier()).state_dict() | {"format_version": torch.tensor(99)})
    assert torch.equal(model(A, B)[0], A + B)


def test_a_model_frees_its_engine_without_the_garbage_collector():
    model = tgo.load(networks.float_sum([-1, 2], [-1, 2]))
    model(A.expand(3, 2), B.expand(3, 2))
    engine = weakref.ref(runner_of(model).engine)
    gc.disable()
    try:
        del model
        assert engine() is None
    finally:
        gc.enable()


def test_casts_are_ignored():
    parent = torch.nn.Sequential(tgo.load(networks.float_sum([1, 2], [1, 2]))).half().to(torch.bfloat16)
    assert torch.equal(parent[0](A, B)[0], A + B)
