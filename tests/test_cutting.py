"""`outputs=`: which tensors it means, and which operators stay."""

import numpy as np
import pytest

import tflite_gpu_ops as tgo
from tflite_gpu_ops.importer import check_supported, read_model
from tflite_gpu_ops.importer.cutting import cut

from .support import networks
from .support.generators import Generator
from .support.metadata import with_metadata


def read(content):
    return read_model(content, tgo.Limits())


def names(file, subgraph=0):
    return [operator.name for operator in file.subgraphs[subgraph].operators]


def chain(*tail):
    """Tensor 0 is the input, and tensor 1 its ABS."""
    g = Generator(0, "float32")
    x = g.tensor([1, 4], "float32", name="x")
    y = g.operator("ABS", [x], g.tensor([1, 4], "float32", name="body/abs"))
    for name in tail:
        y = g.operator(name, [y], g.like(x))
    g.signature("main", {"in": x}, {"out": y})
    return g.done([x], y)


@pytest.mark.parametrize(
    ("tail", "kept"),
    [
        (["SOFTMAX"], []),
        (["LOGISTIC", "RESHAPE", "QUANTIZE", "DEQUANTIZE"], []),
        (["RESHAPE", "ARG_MAX", "CAST"], ["RESHAPE"]),
        (["SOFTMAX", "RESHAPE", "ARG_MAX"], []),
        (["LOGISTIC", "SOFTMAX"], ["LOGISTIC"]),
    ],
)
def test_logits(tail, kept):
    file = cut(read(chain(*tail)), "logits")
    assert (names(file), file.subgraphs[0].outputs) == (["ABS", *kept], (1 + len(kept),))
    assert (file.signatures["main"].inputs, file.signatures["main"].outputs) == ({"in": 0}, {"out": 1 + len(kept)})


def test_an_output_with_no_logits_stays_beside_one_that_has_them():
    g = Generator(0, "float32")
    x = g.tensor([1, 4], "float32")
    boxes, scores = (g.operator(name, [x], g.like(x)) for name in ("EXP", "LOGISTIC"))
    file = cut(read(g.done([x], boxes, scores)), ["logits"])
    assert (names(file), file.subgraphs[0].outputs) == (["EXP"], (boxes, x))


def test_logits_may_be_a_name():
    whole = read(networks.classifier())
    assert cut(whole, "logits").subgraphs[0].outputs == whole.subgraphs[0].outputs


def test_names_and_indices_keep_their_order():
    file = cut(read(chain("EXP", "NEG", "SIN")), [np.int64(3), "body/abs", "out", 1])
    assert file.subgraphs[0].outputs == (3, 1, 4, 1)
    assert file.signatures["main"].outputs == {"tensor3": 3, "body/abs": 1, "out": 4, "body/abs:1": 1}


@pytest.mark.parametrize(
    ("outputs", "error", "message"),
    [
        ([], ValueError, "at least one"),
        ([1.0], TypeError, "got float"),
        (True, TypeError, "got bool"),
        ([-1], ValueError, "no tensor -1; the indices are 0 to 3"),
        ("abs", ValueError, "no tensor is named 'abs'; close to it: 'body/abs'"),
        ("logits", ValueError, "no output ends in SOFTMAX"),
    ],
)
def test_refusals(outputs, error, message):
    with pytest.raises(error, match=message):
        cut(read(chain("SOFTMAX", "EXP")), outputs)


def test_a_tensor_must_be_one_and_be_computed():
    g = Generator(0, "float32")
    x, y, unused = (g.tensor([1], "float32", name="same") for _ in range(3))
    file = read(g.done([x], g.operator("ABS", [x], y)))
    with pytest.raises(ValueError, match=r"\[0, 1, 2\] are all named 'same'"):
        cut(file, "same")
    with pytest.raises(ValueError, match="is no input, constant or result"):
        cut(file, unused)


def test_an_unsupported_tail_goes_with_the_subgraphs_that_it_calls():
    g = Generator(0, "float32")
    x = g.tensor([1], "float32")
    y = g.operator("ABS", [x], g.like(x))
    g.connect([x], [g.operator("WHILE", [y], g.like(x), condSubgraphIndex=1, bodySubgraphIndex=1)])
    g.add_subgraph()
    x = g.tensor([1], "float32")
    whole = read(g.done([x], *g.custom("Unknown", [x], [g.like(x)])))
    with pytest.raises(tgo.ModelError, match="Unknown"):
        check_supported(whole)
    check_supported(cut(whole, y))
    assert names(cut(whole, whole.subgraphs[0].outputs), 1) == ["custom operator 'Unknown'"]


def test_state_stays_only_while_it_is_read():
    whole = read(networks.accumulator([1, 2]))
    total = whole.subgraphs[0].operators[2].outputs
    assert (names(cut(whole, total)), names(cut(whole, total), 1)) == (names(whole), names(whole, 1))
    assert (names(cut(whole, 0)), cut(whole, 0).changes_state) == ([], False)


def test_a_variable_goes_with_its_layer(data):
    whole = read((data / "models" / "lstm_mnist_float32.tflite").read_bytes())
    assert (cut(whole, "logits").changes_state, cut(whole, whole.subgraphs[0].inputs).changes_state) == (True, False)


@pytest.mark.parametrize(
    ("outputs", "labels"), [([3, 2], [["b"], ["a"]]), ([1, 3], [None, ["b"]]), ("logits", [["a"], ["b"]]), (1, [None])]
)
def test_labels_follow_their_outputs(outputs, labels):
    g = Generator(0, "float32")
    x = g.tensor([1, 1], "float32")
    inner = g.operator("ABS", [x], g.like(x))
    g.done([x], g.operator("LOGISTIC", [inner], g.like(x)), g.operator("NEG", [inner], g.like(x)))
    model = tgo.load(with_metadata(g, labels=("a", "b")), backend="reference", outputs=outputs)
    assert [output.labels for output in model.metadata.outputs] == labels
