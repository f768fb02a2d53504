"""A model as one operator under torch.compile and torch.export."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import tflite_gpu_ops as tgo

from .support import networks
from .support.backends import HAS_GPU
from .support.generators import Generator
from .support.litert import LiteRT, assert_same

DEVICE = "cuda" if HAS_GPU else "cpu"
BACKEND = "inductor" if HAS_GPU else "aot_eager"
BATCH = {0: torch.export.Dim("batch")}


class Around(torch.nn.Module):
    def __init__(self, content, call=lambda model, x: model(x)):
        super().__init__()
        self.model, self.call = tgo.load(content), call

    def forward(self, x):
        return self.call(self.model, x)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(scope="module")
def classified():
    content = networks.classifier()
    (x,) = LiteRT(content).random_inputs(np.random.default_rng(0), 7)
    return content, torch.from_numpy(x[:, 0]).to(DEVICE), LiteRT(content).run([x])[0][:, 0]


def test_compiled_whole_for_any_batch_size(classified):
    content, x, want = classified
    compiled = torch.compile(
        Around(content, lambda model, x: model(x.flip(0)).flip(0)), fullgraph=True, backend=BACKEND
    )
    for count in 1, 2, 3:
        assert_same(compiled(x[:count]), want[:count])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(x), want)


@pytest.mark.gpu
def test_compiled_into_cuda_graphs(classified):
    content, x, want = classified
    compiled = torch.compile(Around(content, lambda model, x: model(x.flip(0)).flip(0)), mode="reduce-overhead")
    for shift in range(4):
        assert_same(compiled(x.roll(shift, 0)), np.roll(want, shift, 0))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_as_one_operator(classified, strict):
    content, x, want = classified
    program = torch.export.export(Around(content), (x[:2],), dynamic_shapes=[BATCH], strict=strict)
    assert sum("tflite_gpu" in str(node.target) for node in program.graph.nodes) == 1
    for count in 1, 7:
        assert_same(program.module()(x[:count]), want[:count])


def test_rows_along_a_free_axis_stay_a_symbol():
    a, b = torch.rand(5, 2), torch.rand(5, 2)
    model = tgo.load(networks.float_sum([-1, 2], [-1, 2]))
    program = torch.export.export(model, (a[:3], b[:3]), dynamic_shapes={"inputs": (BATCH, BATCH)})
    assert torch.equal(program.module()(a, b)[0], a + b)
    assert torch.equal(model(a, b)[0], a + b)


def test_stored_programs_load_after_importing_the_package_alone(classified, tmp_path):
    content, x, want = classified
    torch.export.save(torch.export.export(Around(content), (x[:2].cpu(),), dynamic_shapes=[BATCH]), tmp_path / "a.pt2")
    torch.export.save(
        torch.export.export(tgo.nn.Conv2d(torch.ones(1, 1, 1, 1)), (torch.ones(1, 1, 1, 2),)), tmp_path / "b.pt2"
    )
    torch.save((x.cpu(), torch.from_numpy(want)), tmp_path / "pair.pt")
    script = """
import sys, tflite_gpu_ops
assert "torch" not in sys.modules
import torch
x, want = torch.load("pair.pt")
assert torch.equal(torch.export.load("a.pt2").module()(x), want)
assert torch.export.load("b.pt2").module()(torch.ones(1, 1, 1, 2)).sum() == 2
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_signature_keeps_its_names(tmp_path):
    table = np.random.default_rng(0).standard_normal((64, 32), "f")

    def decode(model, tokens):
        result = model.signatures["decode"](tokens=tokens, positions=tokens[0], cache=torch.zeros(1, 8, 32))
        return result["logits"], result

    module, tokens = Around(networks.decoder(table), decode), torch.tensor([[1], [2], [3]])
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    torch.export.save(torch.export.export(module, (tokens,)), tmp_path / "decode.pt2")
    for logits, result in compiled(tokens), torch.export.load(tmp_path / "decode.pt2").module()(tokens):
        assert torch.equal(logits, module(tokens)[0])
        assert torch.equal(result["logits"], logits)


def test_calls_with_state_are_kept_and_stay_in_order():
    def thrice(model, x):
        model(x)
        return model(x), model(x)

    content, x = networks.accumulator((1, 2)), torch.ones(1, 2, device=DEVICE)
    eager, module = Around(content, thrice), Around(content, thrice)
    compiled = torch.compile(module, fullgraph=True, backend=BACKEND)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), eager(x))
    torch.testing.assert_close(module(x), eager(x))
    with pytest.raises(RuntimeError, match="state cannot be exported"):
        torch.export.export(module, (x,))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_sizes_that_depend_on_the_data(fullgraph):
    g = Generator(0, "float32")
    mask = g.tensor([4], "bool")
    content = g.done([mask], g.operator("WHERE", [mask], g.tensor([1, 1], "int64")))
    compiled = torch.compile(Around(content, lambda model, x: model(x) + 1), fullgraph=fullgraph, backend="aot_eager")
    for x in torch.tensor([[True, False, True, True], [False, True, True, False]]):
        assert torch.equal(compiled(x), x.nonzero() + 1)
