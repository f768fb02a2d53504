"""Signatures as objects, and a model that is one signature or ends early."""

import io
import json
import pickle

import numpy as np
import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.model import runner_of

from .support import networks
from .support.generators import Generator
from .support.litert import LiteRT, assert_same

TABLE = np.random.default_rng(0).standard_normal((64, 32), "f")
CACHE, POSITIONS = torch.zeros(1, 8, 32), torch.arange(3)


def literts(name, **inputs):
    runner = LiteRT(networks.decoder(TABLE)).interpreter.get_signature_runner(name)
    return runner(**{key: x.numpy().astype("f" if x.is_floating_point() else "i") for key, x in inputs.items()})


def test_ends_have_the_signatures_names_in_the_order_of_a_call():
    decode = tgo.load(networks.decoder(TABLE)).signatures["decode"]
    assert [(x.name, x.shape) for x in decode.inputs] == [
        ("tokens", (1, 1)),
        ("positions", (1,)),
        ("cache", (1, 8, 32)),
    ]
    assert [y.name for y in decode.outputs] == ["logits", "cache"]
    inputs = {"tokens": torch.tensor([[5]]), "positions": torch.tensor([2]), "cache": CACHE}
    result, want = decode(**inputs), literts("decode", **inputs)
    file = io.BytesIO()
    torch.save(result, file)
    for each in result, pickle.loads(pickle.dumps(result)), torch.load(io.BytesIO(file.getvalue())):
        for info, y in zip(decode.outputs, each, strict=True):
            assert y is each[info.name] is dict(each)[info.name]
            np.testing.assert_allclose(y, want[info.name], atol=1e-4)
    with pytest.raises(KeyError, match=r"'logit'.*'logits', 'cache'"):
        result["logit"]


@pytest.mark.parametrize("prompt_shape", [(4, 3), (4, 1, 3)])
@pytest.mark.parametrize("token_shape", [(4, 1), (4, 1, 1)])
def test_one_takes_what_another_gave_for_a_batch(prompt_shape, token_shape):
    model = tgo.load(networks.decoder(TABLE))
    prompts, tokens = torch.arange(12).view(4, 3), torch.tensor([9, 20, 30, 63])
    cache = model.signatures["prefill"](tokens=prompts.view(prompt_shape), positions=POSITIONS, cache=CACHE)["cache"]
    logits, _ = model.signatures["decode"](tokens=tokens.view(token_shape), positions=torch.tensor([3]), cache=cache)
    for prompt, token, got in zip(prompts, tokens, logits, strict=True):
        own = torch.from_numpy(literts("prefill", tokens=prompt[None], positions=POSITIONS, cache=CACHE)["cache"])
        want = literts("decode", tokens=token.view(1, 1), positions=torch.tensor([3]), cache=own)["logits"]
        np.testing.assert_allclose(got.flatten(), want.ravel(), atol=1e-4)


def test_one_tensor_answers_to_each_of_its_names():
    g = Generator(0, "float32")
    x = g.tensor([1], "float32")
    negated, squared = (g.operator(name, [x], g.like(x)) for name in ("NEG", "SQUARE"))
    g.connect([x], [negated, squared])
    g.signature("both", {"x": x}, {"a": squared, "b": negated, "c": squared})
    result = tgo.load(g.content()).signatures["both"](torch.tensor([3.0]))
    assert {name: y.item() for name, y in result.items()} == {"a": 9, "b": -3, "c": 9}


def test_an_int64_that_would_wrap_is_refused():
    model = tgo.load(networks.decoder(TABLE))
    with pytest.raises(ValueError, match=r"'tokens'.*fit int32"):
        model(torch.tensor([[1, 2, 2**32 + 3]]), POSITIONS, CACHE)


def test_they_share_their_weights_on_the_device():
    model = tgo.load(networks.decoder(TABLE), backend="triton")
    runner, held = runner_of(model), []
    for name, signature in model.signatures.items():
        signature(*(torch.zeros(x.shape, dtype=x.dtype) for x in signature.inputs))
        program = runner.engine.program(runner.entry_as_declared(runner.subgraph_index(name)))
        owners = program, *program.kernels(1).values()
        held.append({x.data_ptr() for each in owners for x in each._constants.values() if x.nbytes >= TABLE.nbytes})
    assert held[0] == held[1] != set()


def test_a_model_may_be_one_signature_and_is_stored_so():
    whole, model = tgo.load(networks.decoder(TABLE)), tgo.load(networks.decoder(TABLE), signature="decode")
    inputs = torch.tensor([[5]]), torch.tensor([2]), CACHE
    assert model.steps() == whole.steps(signature="decode")
    assert model.explain(7) == whole.explain(7, signature="decode")
    want = whole.signatures["decode"](*inputs)
    whole.load_state_dict(model.state_dict())
    for each in model, whole, pickle.loads(pickle.dumps(model)):
        torch.testing.assert_close(each(*inputs), tuple(want))
    with pytest.raises(ValueError, match="no signature 'Decode'; it has 'prefill', 'decode'"):
        tgo.load(networks.decoder(TABLE), signature="Decode")


def test_a_model_may_end_at_its_logits_and_is_stored_so():
    g = Generator(0, "int8")
    x = g.activation((1, 20), 0.05)
    logits = g.filtered("FULLY_CONNECTED", x, (9, 20))
    content = g.done([x], g.operator("SOFTMAX", [logits], g.tensor([], "int8", 1 / 256, -128), beta=1.0))
    oracle = LiteRT(content, keeps_tensors=True)
    (x,) = oracle.random_inputs(np.random.default_rng(0), 3)
    (want,) = oracle.run([x], [logits])
    model, other = tgo.load(content, outputs="logits"), tgo.load(content)
    other.load_state_dict(model.state_dict())
    for each in model, other, pickle.loads(pickle.dumps(model)):
        assert_same(each(torch.from_numpy(x)), want)


def test_the_commands_take_a_signature_and_limits(command, tmp_path):
    (tmp_path / "decoder.tflite").write_bytes(networks.decoder(TABLE))
    chosen = "decoder.tflite", "--signature", "decode"
    assert json.loads(command("inspect", *chosen, "--json").out)["inputs"][0]["shape"] == [1, 1]
    assert "agree" in command("verify", *chosen).out
    np.savez("x.npz", tokens=np.int32([[5]]), positions=np.int32([2]), cache=CACHE.numpy())
    command("run", *chosen, "x.npz", "--output", "y.npz")
    want = literts("decode", tokens=torch.tensor([[5]]), positions=torch.tensor([2]), cache=CACHE)["logits"]
    np.testing.assert_allclose(next(iter(np.load("y.npz").values())), want, atol=1e-4)
    assert "'prefill', 'decode'" in command("bench", "decoder.tflite", "--signature", "x", status=2).err
    assert "limit of 2" in command("run", *chosen, "--limit", "rank=2", status=2).err
