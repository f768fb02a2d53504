"""Each script runs against LiteRT and against us, and must see the same."""

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert
from ai_edge_litert import schema_py_generated as schema
from tflite_writer import ModelWriter

import tflite_gpu_ops as tgo

from .support import networks
from .support.cases import CASES
from .support.generators import Generator
from .support.litert import LiteRT, random_array, with_shapes
from .test_cli_run import MODEL

CLASSIFIER = with_shapes(networks.classifier())
pytestmark = pytest.mark.filterwarnings("ignore:.*reference arithmetic")


def case(operator, dtype, name, seed=0):
    return with_shapes(CASES[operator, dtype, name](Generator(seed, dtype), operator))


def assert_alike(got, want, where=""):
    assert type(got) is type(want), where
    if isinstance(want, dict):
        assert list(got) == list(want), where
        for key in want:
            assert_alike(got[key], want[key], f"{where}[{key!r}]")
    elif isinstance(want, list | tuple):
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_alike(*pair, f"{where}[{index}]")
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), where
        np.testing.assert_allclose(got, want, 0, 1e-5 * np.abs(want).max(initial=0) * (want.dtype.kind == "f"), where)
    else:
        assert got == want, where


def on_both(script, content, resolver="AUTO", **options):
    def seen(module):
        resolver_type = module.OpResolverType[resolver]
        return script(module.Interpreter(model_content=content, experimental_op_resolver_type=resolver_type, **options))

    assert_alike(seen(tgo), seen(litert))


def step(interpreter, seed=0):
    rng = np.random.default_rng(seed)
    for details in interpreter.get_input_details():
        interpreter.set_tensor(details["index"], random_array(rng, tuple(details["shape"]), details["dtype"]))
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def usual(interpreter):
    before = interpreter.get_input_details(), interpreter.get_output_details(), interpreter.get_signature_list()
    interpreter.allocate_tensors()
    return before, step(interpreter), step(interpreter, 1), interpreter.get_output_details()


@pytest.mark.parametrize("resolver", ["AUTO", "BUILTIN", "BUILTIN_REF"])
def test_the_usual_script(resolver):
    on_both(usual, CLASSIFIER, resolver, num_threads=2)


@pytest.mark.parametrize("resolver", ["AUTO", "BUILTIN_REF"])
@pytest.mark.parametrize("name", ["mobilenet_v2_uint8", "kws_int8", "vww_float32", "wakeword_int8"])
def test_the_usual_script_on_real_files(data, name, resolver):
    on_both(usual, (data / "models" / f"{name}.tflite").read_bytes(), resolver)


@pytest.mark.parametrize("name", ["mobilenet_v2_int8", "blazeface_sparse_float16", "lyra_quantizer_float32"])
def test_details_of_every_tensor_and_operator(data, name):
    def script(interpreter):
        subgraphs = map(interpreter.get_tensor_details, range(interpreter.num_subgraphs()))
        return list(subgraphs), interpreter._get_ops_details(), interpreter.get_signature_list()

    on_both(script, (data / "models" / f"{name}.tflite").read_bytes(), "BUILTIN_REF")


def test_the_private_names_that_scripts_use():
    def script(interpreter):
        native, runner = interpreter._interpreter, interpreter.get_signature_runner()
        index = interpreter._get_op_details(np.int32(1))["outputs"][0]
        of_a_tensor = "Name", "Size", "SizeSignature", "Type", "Quantization", "QuantizationParameters"
        return (
            interpreter._get_op_details(np.int32(1)),
            interpreter._get_tensor_details(index, 0),
            interpreter._get_full_signature_list(),
            interpreter._signature_defs,
            interpreter._delegates,
            interpreter.experimental_compress_quantization_zero_points,
            (runner._signature_key, runner._subgraph_index, runner._inputs, list(runner._outputs)),
            (native.NumNodes(), native.NumTensors(0), native.NumSubgraphs(), native.GetSignatureDefs()),
            (native.NodeName(1), native.NodeInputs(1), native.NodeOutputs(1)),
            (native.InputIndices(), native.OutputIndices()),
            [getattr(native, f"Tensor{name}")(index, 0) for name in of_a_tensor],
        )

    on_both(script, CLASSIFIER, "BUILTIN_REF")


def test_older_private_calls_work_or_say_what_to_write():
    interpreter = tgo.Interpreter(model_content=CLASSIFIER)
    assert_alike(interpreter._get_tensor_details(0), interpreter.get_input_details()[0])
    with pytest.raises(RuntimeError, match="use set_tensor"):
        interpreter._native_handle()
    with pytest.raises(AttributeError, match=r"no _interpreter\.Invoke; call .* invoke"):
        interpreter._interpreter.Invoke()
    with pytest.raises(ValueError, match="call get_signature_runner"):
        tgo.Interpreter(model_content=CLASSIFIER, signature="serving_default")


def test_a_subclass_may_take_the_names_that_we_use():
    def seen(module):
        class Wrapper(module.Interpreter):
            def __init__(self):
                super().__init__(model_content=CLASSIFIER)
                self.model = "digits"

        wrapper = Wrapper()
        return usual(wrapper), wrapper.reset_all_variables()

    assert_alike(seen(tgo)[0], seen(litert)[0])


def test_an_interpreter_with_custom_operators():
    def seen(module):
        registerers = ["pywrap_genai_ops.GenAIOpsRegisterer"] if module is tgo else []
        return usual(module.InterpreterWithCustomOps(registerers, model_content=CLASSIFIER, num_threads=2))

    assert_alike(seen(tgo), seen(litert))
    file = ModelWriter()
    file.model = schema.ModelT.InitFromPackedBuf(CLASSIFIER)
    code = file.model.operatorCodes[0]
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
    code.customCode = b"Mine"
    with pytest.raises(ValueError, match=r"'Mine'.*register_custom_op"):
        tgo.InterpreterWithCustomOps(["MyRegisterer"], model_content=file.content())


def test_every_tensor_is_preserved():
    count = len(tgo.Interpreter(model_content=CLASSIFIER).get_tensor_details())

    def script(interpreter):
        interpreter.allocate_tensors()
        return step(interpreter), list(map(interpreter.get_tensor, range(count)))

    on_both(script, CLASSIFIER, "BUILTIN_REF", experimental_preserve_all_tensors=True)


def test_tensor_gives_the_buffer_and_get_tensor_a_copy():
    def script(interpreter):
        interpreter.allocate_tensors()
        first, last = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
        x, y, kept = interpreter.tensor(first), interpreter.tensor(last), []
        for value in 7, -90:
            x()[...] = value
            x()[0, 1] = -value
            interpreter.invoke()
            kept += [interpreter.get_tensor(last), y().copy()]
        assert not np.array_equal(kept[0], kept[2])
        return kept

    on_both(script, CLASSIFIER)


@pytest.mark.parametrize("declared", [[1, 5], [-1, 5], [-1], [2, 5]], ids=str)
def test_resizing(declared):
    def script(interpreter):
        seen = []
        for size in 4, 1, 3:
            for details in interpreter.get_input_details():
                interpreter.resize_tensor_input(details["index"], [size, *declared[1:]], strict=-1 in declared)
            seen.append(usual(interpreter))
        return seen

    on_both(script, with_shapes(networks.float_sum(declared, declared)))


def test_a_marked_axis_that_is_no_batch_is_resized_as_litert_does():
    g = Generator(0, "float32")
    x = g.tensor([-1, 5], "float32")
    content = with_shapes(g.done([x], g.operator("MEAN", [x, g.integers([0])], g.like(x))))
    on_both(lambda each: (each.resize_tensor_input(0, [4, 5]), usual(each)), content)


def test_resizing_batches_a_file_that_litert_cannot():
    x = np.random.default_rng(0).integers(-128, 128, (5, 6, 6, 3), np.int8)
    theirs, ours = (module.Interpreter(model_content=CLASSIFIER) for module in (litert, tgo))
    for each in theirs, ours:
        each.resize_tensor_input(0, x.shape)
    ours.allocate_tensors()
    assert ours.get_output_details()[0]["shape"].tolist() == [5, 10]
    (want,) = LiteRT(CLASSIFIER, litert.OpResolverType.AUTO).run([x[:, None]])
    ours.set_tensor(0, x)
    ours.invoke()
    assert_alike(ours.get_tensor(ours.get_output_details()[0]["index"]), want[:, 0])
    assert_alike(ours.get_signature_runner()(image=x[:3]), {"logits": want[:3, 0]})


def test_signature_runners():
    def script(interpreter):
        runner, x = interpreter.get_signature_runner(), np.arange(15, dtype=np.float32).reshape(3, 5)
        return runner.get_input_details(), runner(a=x, b=x[1]), runner(b=x[2], a=x[:2]), runner.get_output_details()

    on_both(script, with_shapes(networks.float_sum([-1, 5], [5])))


def test_two_signatures(data):
    def script(interpreter):
        encode, decode = map(interpreter.get_signature_runner, ("encode", "decode"))
        codes = encode(input_frames=np.linspace(-3, 3, 64, dtype="f")[None, None], num_quantizers=np.int32(9))
        return codes, decode(encoding_indices=codes["output_0"])

    on_both(script, (data / "models" / "lyra_quantizer_float32.tflite").read_bytes())


@pytest.mark.parametrize("key", [("SVDF", "float32", "svdf"), ("READ_VARIABLE", "float32", "running_total")])
def test_state_and_its_reset(key):
    def script(interpreter):
        interpreter.allocate_tensors()
        seen = [step(interpreter, seed) for seed in range(3)]
        interpreter.reset_all_variables()
        return seen, step(interpreter)

    on_both(script, case(*key), "BUILTIN_REF")


def resize(interpreter, details, rows):
    interpreter.resize_tensor_input(details["index"], [rows, *details["shape"][1:]])


BETWEEN_STEPS = {
    "nothing": lambda each, x, y: None,
    "the same size": lambda each, x, y: resize(each, x, x["shape"][0]),
    "there and back": lambda each, x, y: (resize(each, x, 9), resize(each, x, x["shape"][0])),
    "an output": lambda each, x, y: resize(each, y, 9),
    "an output at its size": lambda each, x, y: resize(each, y, y["shape"][0]),
}


@pytest.mark.parametrize("between", BETWEEN_STEPS)
@pytest.mark.parametrize("key", [("SVDF", "float32", "svdf"), ("READ_VARIABLE", "float32", "running_total")])
def test_state_across_a_new_allocation(key, between):
    def script(interpreter):
        usual(interpreter)
        BETWEEN_STEPS[between](interpreter, interpreter.get_input_details()[0], interpreter.get_output_details()[0])
        return usual(interpreter)

    on_both(script, case(*key), "BUILTIN_REF")


@pytest.mark.parametrize("name", ["lstm_mnist_float32", "lstm_mnist_int8"])
def test_an_lstm_forgets_when_its_sequence_changes_length(data, name):
    file = ModelWriter()
    file.model = schema.ModelT.InitFromPackedBuf((data / "models" / f"{name}.tflite").read_bytes())
    main = file.model.subgraphs[0]
    main.operators, main.outputs, file.model.signatureDefs = main.operators[:1], main.operators[0].outputs, None

    def script(interpreter):
        seen = []
        for length in 28, 3, 3, 2:
            interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], [1, length, 28])
            seen.append(usual(interpreter))
        return seen

    on_both(script, file.content(), "BUILTIN_REF")


@pytest.mark.parametrize("declared", [[1, 2], [-1, 2]], ids=str)
def test_a_resource_outlives_a_resize(declared):
    def script(interpreter):
        interpreter.allocate_tensors()
        first = step(interpreter)
        interpreter.resize_tensor_input(0, [3, 2])
        interpreter.allocate_tensors()
        return first, step(interpreter, 1)

    on_both(script, networks.accumulator(declared), "BUILTIN_REF")


@pytest.mark.parametrize("rows", [4, 7])
def test_an_output_may_be_resized_too(rows):
    def script(interpreter):
        for details in interpreter.get_input_details():
            resize(interpreter, details, 4)
        resize(interpreter, interpreter.get_output_details()[0], rows)
        return usual(interpreter)

    on_both(script, with_shapes(networks.float_sum([1, 5], [1, 5])))


def test_a_variable_is_read_and_set():
    def script(interpreter):
        interpreter.allocate_tensors()
        index = int(interpreter._get_ops_details()[0]["inputs"][4])
        seen = [interpreter.get_tensor(index), step(interpreter), interpreter.get_tensor(index)]
        interpreter.set_tensor(index, seen[2] + 1)
        return seen, step(interpreter, 1)

    on_both(script, case("SVDF", "float32", "svdf"), "BUILTIN_REF")


X = np.zeros((1, 6, 6, 3), np.int8)
MISTAKES = {
    "no allocation before set": lambda each: each.set_tensor(0, X),
    "no allocation before invoke": lambda each: each.invoke(),
    "no allocation after resize": lambda each: (usual(each), each.resize_tensor_input(0, [2, 6, 6, 3]), each.invoke()),
    "dtype": lambda each: (each.allocate_tensors(), each.set_tensor(0, X.astype("f"))),
    "shape": lambda each: (each.allocate_tensors(), each.set_tensor(0, X[0])),
    "index": lambda each: each.get_tensor(999),
    "operator": lambda each: each._get_op_details(999),
    "strict": lambda each: each.resize_tensor_input(0, [2, 6, 6, 3], strict=True),
    "resizing no tensor": lambda each: each.resize_tensor_input(999, [1]),
    "resizing weights": lambda each: each.resize_tensor_input(each._get_ops_details()[0]["inputs"][1], [1]),
    "channels": lambda each: (each.resize_tensor_input(0, [1, 6, 6, 2]), each.allocate_tensors()),
    "signature": lambda each: each.get_signature_runner("other"),
    "input name": lambda each: each.get_signature_runner()(other=X),
    "no model": lambda each: type(each)(),
    "no file": lambda each: type(each)("missing.tflite"),
    "threads": lambda each: type(each)(str(MODEL), num_threads=0),
    "resolver": lambda each: type(each)(str(MODEL), experimental_op_resolver_type=2),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_the_same_kind_of_error(mistake):
    def script(interpreter):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            MISTAKES[mistake](interpreter)
        return isinstance(caught.value, ValueError)

    on_both(script, CLASSIFIER)


def test_what_is_not_mirrored_warns():
    with pytest.warns(UserWarning, match="delegates are ignored"):
        assert "xnnpack" in repr(tgo.Interpreter(MODEL, experimental_delegates=[tgo.load_delegate("edge.so")]).model)
    with pytest.warns(UserWarning, match="without its delegates"):
        ours = tgo.Interpreter(MODEL, None, None, 1, litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    assert "arithmetic='reference'" in repr(ours.model)


def test_it_takes_the_best_device_and_the_keywords_of_load():
    assert tgo.Interpreter(MODEL).model.device == tgo.load(MODEL).device
    assert "backend='reference', arithmetic='micro'" in repr(
        tgo.interpreter.Interpreter(MODEL, backend="reference", arithmetic="micro").model
    )
