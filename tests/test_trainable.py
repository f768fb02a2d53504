"""`Trainable` gives LiteRT's integers before and after its weights move, and saves them."""

import copy
import io
import pickle
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from sklearn.datasets import load_digits
from tflite_writer import ModelWriter
from torch.nn.functional import cross_entropy

import tflite_gpu_ops as tgo
from tflite_gpu_ops.convert.layers import exact
from tflite_gpu_ops.runtime.model import runner_of

from .support import generators as make
from .support import twins
from .support.litert import LiteRT, as_tuple, runtime_for, with_shapes
from .support.twins import Source, converted, in_litert, pictures, spoiled

DIGITS = Path(__file__).parents[1] / "examples" / "digits"
INT8 = converted(Source())
X = pictures(6, seed=1)


@torch.no_grad()
def shaken(net):
    generator = torch.Generator().manual_seed(0)
    for x in net.parameters():
        x *= 1 + 0.2 * torch.randn(x.shape, generator=generator).to(x.device)
    return net


def assert_litert_gives_the_same(net, content, arithmetic="reference", samples=2):
    raw = LiteRT(content).random_inputs(np.random.default_rng(0), samples)
    inputs = [
        info.dequantize(x) if info.scale else torch.from_numpy(x) for info, x in zip(net.inputs, raw, strict=True)
    ]
    with torch.no_grad():
        results = as_tuple(net(*inputs))
    for info, got, want in zip(net.outputs, results, runtime_for(arithmetic, content).run(raw), strict=True):
        np.testing.assert_array_equal(got, info.dequantize(want))


@pytest.mark.parametrize("kernels", ["reference", "triton"])
@pytest.mark.parametrize("generate", [make.convolution, make.grouped_convolution, make.fully_connected, make.depthwise])
@pytest.mark.parametrize(("dtype", "arithmetic"), [("uint8", "reference"), ("int8", "reference"), ("int8", "xnnpack")])
def test_moved_weights_give_litert_s_integers(generate, dtype, arithmetic, kernels):
    content = with_shapes(generate(make.Generator(len(arithmetic), dtype)))
    net = shaken(tgo.Trainable(content, arithmetic, backend=kernels))
    assert net.content() != content
    with mock.patch.object(exact._Step, "_run", autospec=True, side_effect=exact._Step._run) as run:
        assert_litert_gives_the_same(net, net.content(), arithmetic)
    names = {call.args[0].kernel.name for call in run.call_args_list if call.args[0].kernel.backend == "triton"}
    assert bool(names & {"run_time_matrix", "run_time_depthwise"}) == (kernels == "triton")


@pytest.mark.parametrize("arithmetic", ["reference", "xnnpack", "micro"])
def test_a_network_under_each_profile(arithmetic):
    net = shaken(tgo.Trainable(INT8, arithmetic))
    assert_litert_gives_the_same(net, net.content(), arithmetic, 20)


@pytest.mark.parametrize("arithmetic", ["xnnpack-arm", "xnnpack-a53", "builtin-arm"])
def test_a_network_under_arm_s_profiles(arithmetic):
    net = shaken(tgo.Trainable(INT8, arithmetic, outputs="logits"))
    model = tgo.load(net.content(), "cpu", "reference", arithmetic, outputs="logits")
    assert torch.equal(net(X), model.outputs[0].dequantize(model(model.inputs[0].quantize(X))))


@pytest.mark.parametrize("name", ["models/kws_int16x8", "models/resnet8_int8", "converted/mlp_a8w4"])
def test_real_files_once_their_weights_moved(name, data):
    net = shaken(tgo.Trainable(data / f"{name}.tflite"))
    assert_litert_gives_the_same(net, net.content())


def test_an_untrained_save_is_the_same_file(data, tmp_path):
    paths = [path for path in data.glob("*/*.tflite") if any(part in path.name for part in ("int", "w8", "w4", "pt2e"))]
    saved = 0
    for path in paths:
        model = tgo.load(path, "cpu", "reference")
        if not runner_of(model).file.changes_state:
            tgo.Trainable(model).save(tmp_path / "new.tflite", overwrite=True)
            assert (tmp_path / "new.tflite").read_bytes() == path.read_bytes(), path.name
            saved += 1
    assert saved >= 20


def test_gradients_are_near_those_of_the_source():
    source, net, x = Source().eval(), tgo.Trainable(INT8, device="cpu", outputs="logits"), pictures(64).requires_grad_()
    classes = torch.zeros(64, dtype=torch.int64)
    wanted = torch.autograd.grad(cross_entropy(source(x.movedim(-1, 1)), classes), [x, *source.left.parameters()])
    left = runner_of(tgo.load(INT8)).subgraph.operators[twins.LEFT].inputs[1:]
    found = torch.autograd.grad(cross_entropy(net(x), classes), [x, *(net.tensors[str(index)] for index in left)])
    for got, want in zip(found, wanted, strict=True):
        assert (got.flatten() - want.flatten()).norm() < 0.3 * want.norm()


def test_gradients_stay_finite_where_rounding_gives_a_variance_of_zero():
    w = ModelWriter()
    x = w.tensor((1, 2), "int8", 0.01, -128)
    y = w.operator("DEQUANTIZE", [x], w.tensor((1, 2), "float32"))
    y = w.operator("SQRT", [y], w.tensor((1, 2), "float32"))
    w.connect([x], [y])
    variance = torch.tensor([[0.001, 1]], requires_grad=True)
    tgo.Trainable(w.content())(variance).sum().backward()
    assert variance.grad.tolist() == [[0, pytest.approx(0.5)]]


def test_the_spoiled_example_trains_back(tmp_path):
    test = np.load(DIGITS / "test.npz")

    def accuracy(content):
        (scores,) = in_litert(content, torch.from_numpy(test["image"])[..., None] / 255)
        return (scores.argmax(1) == test["labels"]).mean()

    digits = load_digits()
    x, classes = torch.tensor(digits.images[:-360, ..., None] / 16).float(), torch.tensor(digits.target[:-360])
    content = spoiled(spoiled((DIGITS / "model.tflite").read_bytes(), 0, 70), 2, 70)
    assert accuracy(content) < 0.85
    net = tgo.Trainable(content, outputs="logits")
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for step in range(90):
        batch = torch.randint(len(x), (64,), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        cross_entropy(net(x[batch]), classes[batch]).backward()
        optimizer.step()
    net.save(tmp_path / "new.tflite")
    assert accuracy((tmp_path / "new.tflite").read_bytes()) > 0.93
    assert tgo.load(tmp_path / "new.tflite").outputs[0].name == "scores"


def test_it_is_an_ordinary_module():
    net = shaken(tgo.Trainable(INT8, "xnnpack"))
    fresh = tgo.Trainable(tgo.load(INT8, arithmetic="xnnpack"))
    with torch.inference_mode():
        assert not torch.equal(fresh(X), net(X))
    fresh.load_state_dict(net.state_dict())
    for other in fresh, copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        assert torch.equal(other(X), net(X))
        other(X)[:, 0].sum().backward()
        assert all(x.grad.any() for x in other.parameters())
    with pytest.raises(TypeError, match="real values"):
        net(X.to(torch.int8))
    with pytest.raises(ValueError, match="shape"):
        net(X[:, :4])


def test_distributed_data_parallel(tmp_path):
    plain, net = (tgo.Trainable(INT8, device="cpu", outputs="inner") for _ in range(2))
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(net)
        for each in plain, plain, wrapped, wrapped:  # a second step fails if a parameter had no gradient
            each(X).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (plain, net)))


def with_metadata_and_a_shared_bias(model, subgraph):
    left, right = (subgraph.tensors[subgraph.operators[at].inputs[2]] for at in (twins.LEFT, twins.RIGHT))
    right.buffer = left.buffer
    model.metadata = [schema.MetadataT("notes", left.buffer)]
    maps = ([schema.TensorMapT(name, side[0])] for name, side in (("x", subgraph.inputs), ("y", subgraph.outputs)))
    model.signatureDefs = [schema.SignatureDefT(*maps, signatureKey="main")]


def test_all_that_was_not_trained_stays():
    file = io.BytesIO(twins.edited(INT8, with_metadata_and_a_shared_bias))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    net = shaken(tgo.Trainable(file.getvalue()))
    content = net.content()
    assert_litert_gives_the_same(net, content)
    assert zipfile.ZipFile(io.BytesIO(content)).read("labels.txt") == b"cat\ndog\n"
    assert LiteRT(content).interpreter.get_signature_list() == {"main": {"inputs": ["x"], "outputs": ["y"]}}
    old, new = map(schema.ModelT.InitFromPackedBuf, (file.getvalue(), content))
    np.testing.assert_array_equal(*(each.buffers[each.metadata[0].buffer].data for each in (old, new)))


def test_save_keeps_its_source_and_writes_nothing_that_diverged(tmp_path):
    path, link = tmp_path / "m.tflite", tmp_path / "link.tflite"
    path.write_bytes(INT8)
    link.symlink_to(path)
    for source in path, tgo.load(path):
        with pytest.raises(ValueError, match="is the source"):
            shaken(tgo.Trainable(source)).save(link)
    net = shaken(tgo.Trainable(path))
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        net.save(path, overwrite=True)
    assert (path.read_bytes(), sorted(tmp_path.iterdir())) == (INT8, [link, path])
    net.save(path, overwrite=True)
    assert path.read_bytes() == net.content() != INT8
    next(net.parameters()).data.fill_(torch.nan)
    with pytest.raises(ValueError, match="diverged"):
        net.save(tmp_path / "new.tflite")
