"""Rows along a free first axis give LiteRT's result for the resized input, and are a batch where they stay apart."""

import numpy as np
import pytest
import torch
from ai_edge_litert import interpreter as litert

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.model import runner_of

from .support.cases import CASES
from .support.generators import Generator
from .support.litert import LiteRT, as_tuple, assert_same, random_array
from .support.networks import SAME, accumulator
from .test_interpreter import assert_alike

SHAPE = 1, 4, 6, 2
NO_END = 2**31 - 1


def op(g, name, *inputs, dtype="float32", **options):
    """A list among the inputs is a constant of integers."""
    inputs = [g.integers(x) if isinstance(x, list) else x for x in inputs]
    return g.operator(name, inputs, g.tensor([], dtype), **options)


def count(g, x):
    """The number of rows, as a vector of one."""
    return op(g, "STRIDED_SLICE", op(g, "SHAPE", x, dtype="int32", outType=2), [0], [1], [1], dtype="int32")


def sized(g, x, *rest):
    return op(g, "CONCATENATION", count(g, x), list(rest), dtype="int32", axis=0)


def halves_swapped(g, x):
    parts = [g.tensor([], "float32") for _ in range(2)]
    g.operator("SPLIT", [g.integers(0), op(g, "RESHAPE", x, [-1, 24])], parts, numSplits=2)
    return op(g, "CONCATENATION", *parts[::-1], axis=1)


def rows_last(g, x, name, **options):
    turned = op(g, "TRANSPOSE", x, [3, 1, 2, 0])
    return op(g, "TRANSPOSE", op(g, name, turned, **options), [3, 1, 2, 0])


def attention(g, x):
    flat = op(g, "RESHAPE", x, [-1, 48])
    return op(g, "BATCH_MATMUL", op(g, "BATCH_MATMUL", flat, flat, adjY=True), flat)


def dilated(g, x):
    spread = op(g, "SPACE_TO_BATCH_ND", x, [2, 2], [[0, 0], [0, 0]])
    return op(g, "BATCH_TO_SPACE_ND", g.filtered("CONV_2D", spread, (3, 2, 2, 2), **SAME), [2, 2], [[0, 0], [0, 0]])


def through_time_major(g, x):
    steps = op(g, "RESHAPE", op(g, "TRANSPOSE", x, [1, 0, 2, 3]), [-1, 12])
    return op(g, "TRANSPOSE", op(g, "RESHAPE", g.filtered("FULLY_CONNECTED", steps, (5, 12)), [4, -1, 5]), [1, 0, 2])


def doubled_in_a_loop(g, x, step):
    """Two turns of `step`."""
    main, results = g.subgraph, [g.tensor([], "int32"), g.tensor([], "float32")]
    g.operator("WHILE", [g.integers(0), x], results, condSubgraphIndex=1, bodySubgraphIndex=2)
    for is_body in False, True:
        g.add_subgraph()
        turn, y = g.tensor([], "int32"), g.tensor([-1, *SHAPE[1:]], "float32")
        if is_body:
            g.connect([turn, y], [op(g, "ADD", turn, g.integers(1), dtype="int32"), op(g, "ADD", y, step(g, y))])
        else:
            g.connect([turn, y], [op(g, "LESS", turn, g.integers(2), dtype="bool")])
    g.subgraph = main
    return results[1]


def mean_of_rows(g, x):
    return op(g, "MEAN", x, [0], keepDims=True)


MIXING = {
    "centred": lambda g, x: op(g, "SUB", x, mean_of_rows(g, x)),
    "largest of all": lambda g, x: op(g, "DIV", x, op(g, "REDUCE_MAX", x, [0, 1, 2, 3])),
    "sum": lambda g, x: op(g, "SUM", x, [-4], keepDims=True),
    "running sum": lambda g, x: op(g, "CUMSUM", x, g.integers(0)),
    "reversed": lambda g, x: op(g, "REVERSE_V2", x, [0]),
    "reversed by strides": lambda g, x: op(g, "STRIDED_SLICE", x, [0], [0], [-1], beginMask=1, endMask=1),
    "first": lambda g, x: op(g, "GATHER", x, [0], axis=0),
    "first four": lambda g, x: op(g, "STRIDED_SLICE", x, [0], [4], [1]),
    "last": lambda g, x: op(g, "STRIDED_SLICE", x, [-1], [NO_END], [1]),
    "softmax": lambda g, x: rows_last(g, x, "SOFTMAX", beta=1.0),
    "normalized": lambda g, x: rows_last(g, x, "L2_NORMALIZATION"),
    "attention": attention,
    "as an image": lambda g, x: op(
        g,
        "RESHAPE",
        op(g, "MAX_POOL_2D", op(g, "RESHAPE", x, [1, -1, 1, 48]), filterHeight=3, filterWidth=1, **SAME),
        [-1, 48],
    ),
    "over their number": lambda g, x: op(g, "DIV", x, op(g, "CAST", count(g, x))),
    "at most four": lambda g, x: op(
        g,
        "SLICE",
        x,
        [0] * 4,
        op(g, "MINIMUM", op(g, "SHAPE", x, dtype="int32", outType=2), [4, 9, 9, 9], dtype="int32"),
    ),
    "twice": lambda g, x: op(g, "RESHAPE", op(g, "CONCATENATION", x, x, axis=0), [-1, 96]),
    "tiled": lambda g, x: op(g, "RESHAPE", op(g, "TILE", x, [2, 1, 1, 1]), [-1, 96]),
    "transposed and reshaped": lambda g, x: op(g, "RESHAPE", op(g, "TRANSPOSE", x, [1, 0, 2, 3]), [-1, 48]),
    "in blocks": lambda g, x: op(g, "RESHAPE", op(g, "SPACE_TO_BATCH_ND", x, [2, 2], [[0, 0], [0, 0]]), [-1, 48]),
    "halves": halves_swapped,
    "one long row": lambda g, x: op(g, "RESHAPE", x, [1, -1]),
    "in a loop": lambda g, x: doubled_in_a_loop(g, x, mean_of_rows),
}
APART = {
    "convolution": lambda g, x: g.filtered("CONV_2D", x, (3, 3, 3, 2), **SAME),
    "dilated": dilated,
    "centred": lambda g, x: op(g, "SUB", x, op(g, "MEAN", x, [1, 2], keepDims=True)),
    "flattened": lambda g, x: op(g, "SOFTMAX", op(g, "RESHAPE", x, sized(g, x, 48)), beta=1.0),
    "time-major": through_time_major,
    "cropped": lambda g, x: op(g, "STRIDED_SLICE", x, [0, 1], [0, 3], [1, 1], beginMask=1, endMask=1),
    "one channel": lambda g, x: op(g, "STRIDED_SLICE", x, [0, 1], [0, 2], [1, 1], ellipsisMask=1, shrinkAxisMask=2),
    "sliced": lambda g, x: op(g, "SLICE", x, [0, 1, 0, 0], sized(g, x, 2, 3, 2)),
    "with a token": lambda g, x: op(
        g, "CONCATENATION", x, op(g, "FILL", sized(g, x, 1, 6, 2), g.integers(7, dtype="f4")), axis=1
    ),
    "attention": lambda g, x: op(g, "BATCH_MATMUL", x, x, adjY=True),
    "rows last": lambda g, x: rows_last(g, x, "TANH"),
    "in a loop": lambda g, x: doubled_in_a_loop(g, x, lambda g, y: op(g, "TANH", y)),
}
each_graph = pytest.mark.parametrize(
    "build", [*MIXING.values(), *APART.values()], ids=[*MIXING, *(f"apart, {name}" for name in APART)]
)


def file_of(build, seed=0):
    g = Generator(seed, "float32")
    x = g.tensor([-1, *SHAPE[1:]], "float32")
    return g.done([x], build(g, x))


def resized(module, content, *inputs):
    interpreter = module.Interpreter(model_content=content, experimental_op_resolver_type=module.OpResolverType(2))
    indices = [details["index"] for details in interpreter.get_input_details()]
    for index, x in zip(indices, inputs, strict=True):
        interpreter.resize_tensor_input(index, x.shape, strict=True)
    interpreter.allocate_tensors()
    for index, x in zip(indices, inputs, strict=True):
        interpreter.set_tensor(index, x)
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def rows_of(number, shape=SHAPE[1:]):
    return random_array(np.random.default_rng(number), (number, *shape), "float32")


def samples_in(model, *inputs):
    return runner_of(model).checkers[None](list(map(torch.from_numpy, inputs)), {}).size


@each_graph
def test_rows_give_literts_result(build):
    content = file_of(build)
    model = tgo.load(content)
    for x in map(rows_of, (6, 1, 2, 3)):
        (want,) = resized(litert, content, x)
        assert_same(model(torch.from_numpy(x)), want)
        assert_alike(resized(tgo, content, x), [want])


@pytest.mark.parametrize("name", APART)
def test_rows_that_stay_apart_are_samples(name):
    assert samples_in(tgo.load(file_of(APART[name])), rows_of(5)) == 5


@pytest.mark.parametrize("seed", range(40))
def test_a_chain_of_such_graphs(seed):
    keeping = [MIXING[name] for name in ("centred", "running sum", "reversed", "softmax", "over their number")]
    keeping += [APART["centred"], APART["rows last"]] * 4

    def chain(g, x):
        for _ in range(2):
            x = g.pick(*keeping)(g, x)
        return g.pick(*APART.values())(g, x)

    content, x = file_of(chain, seed), rows_of(5)
    assert_same(tgo.load(content)(torch.from_numpy(x)), resized(litert, content, x)[0], 1e-4)


@pytest.mark.filterwarnings("ignore:.*reference arithmetic")
def test_what_is_proved_of_each_operator_holds():
    """A case's first input becomes the rows, once as it is and once behind a new axis."""
    proved = set()
    for key in (key for key in CASES if key[1] == "float32"):
        for seed in range(4):
            g = Generator(seed, key[1])
            CASES[key](g, key[0])
            main = g.model.subgraphs[0]
            if g.runs_on or g.calls > 1 or not len(main.inputs):
                continue
            x = main.tensors[main.inputs[0]]
            x.shape = [1, *x.shape[seed % 2 :]]
            x.shapeSignature = [-1, *x.shape[1:]]
            try:
                model = tgo.load(g.content(), backend="reference")
            except tgo.ModelError:
                continue
            shapes = tuple(info.shape for info in model.inputs)
            if not runner_of(model).free_axis._probe(0, shapes, (0,)):
                continue
            inputs = [random_array(g.rng, (1, *info.shape), info.dtype) for info in model.inputs]
            inputs = [array[0] for array in g.adjust(*inputs)]
            inputs[0] = np.concatenate([inputs[0] * np.array(n, inputs[0].dtype) for n in (1, 0.5, 0.25, 0.75)])
            first, *others = (torch.from_numpy(np.array(array)) for array in inputs)
            wholes, apart = as_tuple(model(first[None], *others)), as_tuple(model(first[:, None], *others))
            for whole, rows in zip(wholes, apart, strict=True):
                assert_same(rows.flatten(0, 1), whole[0].cpu().numpy())
            proved.add(key[0])
    assert len(proved) > 60


def test_one_more_axis_is_always_a_batch():
    content, x = file_of(MIXING["centred"]), rows_of(3, (5, *SHAPE[1:]))
    want = np.stack([resized(litert, content, sample)[0] for sample in x])
    assert_same(tgo.load(content)(torch.from_numpy(x)), want)


def test_inputs_may_have_different_numbers_of_rows():
    g = Generator(0, "float32")
    a, b = g.tensor([-1, 4], "float32"), g.tensor([-1, 4], "float32")
    content = g.done([a, b], op(g, "BATCH_MATMUL", a, b, adjY=True))
    model = tgo.load(content)
    for counts in (3, 5), (4, 4), (4, 1), (1, 4):
        inputs = [rows_of(number, (4,)) for number in counts]
        assert_same(model(*map(torch.from_numpy, inputs)), resized(litert, content, *inputs)[0])
    assert samples_in(model, rows_of(4, (4,)), rows_of(1, (4,))) == 4


def test_a_constant_that_fits_one_number_of_rows():
    content = file_of(lambda g, x: op(g, "REDUCE_MAX", op(g, "ADD", x, g.constant(rows_of(5))), [0], keepDims=True))
    assert_same(tgo.load(content)(torch.from_numpy(rows_of(5))), resized(litert, content, rows_of(5))[0])


def test_a_file_that_litert_cannot_resize_is_a_batch_unless_it_mixes_rows():
    content, x = file_of(lambda g, x: op(g, "RESHAPE", op(g, "TANH", x), [1, 48])), rows_of(5)
    assert_same(tgo.load(content)(torch.from_numpy(x)), LiteRT(content).run([x[:, None]])[0][:, 0])
    mixing = tgo.load(file_of(lambda g, x: op(g, "RESHAPE", MIXING["centred"](g, x), [1, 48])))
    with pytest.raises(tgo.ModelError, match=r"\[5, 4, 6, 2\] cannot become \[1, 48\]"):
        mixing(torch.from_numpy(x))


def test_rows_that_stay_apart_have_a_state_each():
    model, x = tgo.load(accumulator([-1, 2])), rows_of(3, (2,))
    model(torch.from_numpy(x[:, None]))
    assert_same(model(torch.from_numpy(x)), 2 * x + np.float32([5, 7]))


def test_rows_that_mix_only_in_a_later_call():
    model, x = tgo.load(accumulator([-1, 2], mean_of_rows)), rows_of(3, (2,))
    model(torch.from_numpy(x))
    assert_same(model(torch.from_numpy(x)), x + x.mean(0) + np.float32([5, 7]))


def test_a_batch_does_not_count_against_the_limits():
    model = tgo.load(file_of(APART["flattened"]), limits=tgo.Limits(tensor_bytes=200))
    assert model(torch.from_numpy(rows_of(50))).shape == (50, 48)


def test_to_torch_takes_rows_that_mix_only_at_a_given_size():
    content, x = file_of(MIXING["centred"]), rows_of(5)
    with pytest.raises(AssertionError, match=r"must end in \[1, 4, 6, 2\]"):
        tgo.to_torch(content)(torch.from_numpy(x))
    assert_same(tgo.to_torch(content, shapes=[x.shape])(torch.from_numpy(x)), resized(litert, content, x)[0])


@pytest.mark.parametrize("name", ["kws_dynamic", "ocr_dynamic", "resnet8_int8", "vww_float32"])
def test_real_files_stay_batches(data, name):
    model = tgo.load(data / "models" / f"{name}.tflite")
    (info,) = model.inputs
    assert samples_in(model, random_array(np.random.default_rng(0), (5, *info.shape[1:]), info.dtype)) == 5


def test_the_command_line_runs_rows_that_mix_together(command, tmp_path):
    content, x = file_of(MIXING["centred"]), rows_of(5)
    (tmp_path / "model.tflite").write_bytes(content)
    np.save("x.npy", x)
    command("run", "model.tflite", "x.npy", "--output", "y.npz")
    (got,) = np.load("y.npz").values()
    np.testing.assert_allclose(got.reshape(x.shape), resized(litert, content, x)[0], atol=1e-6)
    np.savez("dump.npz", tensor0=x, tensor3=resized(litert, content, x)[0])
    command("verify", "model.tflite", "--against", "dump.npz")
