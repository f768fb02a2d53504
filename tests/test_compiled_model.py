"""Each script runs against LiteRT's CompiledModel and against ours, and must see the same."""

import dataclasses
import inspect

import numpy as np
import pytest
from ai_edge_litert import compiled_model as litert

import tflite_gpu_ops as tgo
from tflite_gpu_ops.interpreter import compiled_model as ours

from .support import networks
from .support.generators import Generator
from .support.litert import random_array, with_shapes
from .test_cli_run import MODEL
from .test_interpreter import CLASSIFIER, assert_alike, case

SUM = with_shapes(networks.float_sum([-1, 5], [-1, 5]))
KEY = "serving_default"


def on_both(script, content, mode=None):
    def seen(module):
        options = module.Options(cpu_options=module.CpuOptions(1, mode and module.CpuKernelMode[mode]))
        with module.CompiledModel.from_buffer(content, options=options) as model:
            return script(model)

    assert_alike(seen(ours), seen(litert))


def read(buffer):
    details = buffer.get_tensor_details()
    return buffer.read(details["shape"], details["dtype"])


def filled(buffers, seed=0):
    rng = np.random.default_rng(seed)
    for buffer in buffers:
        buffer.write(random_array(rng, **buffer.get_tensor_details()))
    return buffers


def usual(model):
    seen = [model.get_signature_list(), model.get_num_signatures()]
    for index, key in enumerate(seen[0]):
        seen += [model.get_signature_by_index(index), model.get_signature_index(key)]
        seen += [model.get_input_tensor_details(key), model.get_output_tensor_details(key)]
        seen += [model.get_input_buffer_requirements(0, index), model.get_output_buffer_requirements(0, index)]
        inputs, outputs = model.create_input_buffers(index), model.create_output_buffers(index)
        for seed in range(2):
            model.run_by_index(index, filled(inputs, seed), outputs)
            seen += map(read, outputs)
    return seen


@pytest.mark.parametrize("mode", [None, "REFERENCE"])
def test_the_usual_script(mode):
    on_both(usual, CLASSIFIER, mode)


@pytest.mark.parametrize("mode", [None, "REFERENCE"])
@pytest.mark.parametrize("name", ["kws_int8", "wakeword_int8"])
def test_the_usual_script_on_real_files(data, name, mode):
    on_both(usual, (data / "models" / f"{name}.tflite").read_bytes(), mode)


def test_state_lasts_from_run_to_run():
    on_both(usual, case("READ_VARIABLE", "float32", "running_total"), "REFERENCE")


def test_buffers_are_in_the_order_of_the_subgraph_and_signatures_in_that_of_the_file():
    g = Generator(0, "float32")
    a, b, c = (g.tensor([1, 5], "float32", name=name) for name in "xzy")
    ab, bc, ac = (g.operator("SUB", pair, g.like(a)) for pair in ([a, b], [b, c], [a, c]))
    for key in "second", "first":
        g.signature(key, {"p": a, "r": c, "q": b}, {"m": ac, "k": ab, "l": bc})
    on_both(usual, with_shapes(g.done([b, c, a], bc, ab, ac)))


@pytest.mark.parametrize("key", [KEY, ""])
def test_running_by_name(key):
    def script(model):
        inputs = {name: model.create_input_buffer_by_name(key, name) for name in "ba"}
        outputs = {name: model.create_output_buffer_by_name(key, name) for name in ("double", "total")}
        filled(inputs.values())
        model.run_by_name(key, inputs | {"spare": inputs["a"]}, outputs)
        return {name: read(buffer) for name, buffer in outputs.items()}, model.get_signature_index("other")

    on_both(script, SUM)


def test_resizing_and_buffers_of_an_earlier_size():
    def script(model):
        inputs, outputs = filled(model.create_input_buffers(0)), model.create_output_buffers(0)
        model.resize_input_tensor(0, [3, 5])
        model.resize_input_tensor_by_name(KEY, "b", np.array([3, 5]))
        seen = usual(model)
        model.run_by_index(0, inputs, outputs)
        return seen, list(map(read, outputs)), model.get_input_tensor_details(KEY)

    on_both(script, SUM)


def test_buffers_move_bytes():
    def script(model):
        buffer = model.create_input_buffers(0)[0]
        buffer.write(np.arange(10, dtype=np.float32)[::2])
        buffer.write(np.array([[7, 8]], np.int32))
        return buffer.read(5, np.float32), buffer.read(6, np.uint8), buffer.read(0, "int8")

    on_both(script, SUM)


def test_a_buffer_shares_host_memory():
    def script(model):
        inputs, outputs = filled(model.create_input_buffers(0)), model.create_output_buffers(0)
        raw = np.zeros(32, np.float32)
        start = -raw.ctypes.data % 64 // 4  # LiteRT copies an array that is not aligned
        total = raw[start : start + 5].reshape(1, 5)
        outputs[0] = type(outputs[0]).create_from_host_memory(total)
        model.run_by_index(0, inputs, outputs)
        assert total.all()
        return total, outputs[0].get_tensor_details()

    on_both(script, SUM)


def test_a_batch_and_a_flat_input_where_litert_takes_neither():
    x = np.random.default_rng(0).integers(-128, 128, (3, 8, 8, 1), np.int8)
    theirs, want = litert.CompiledModel.from_file(str(MODEL)), []
    inputs, outputs = theirs.create_input_buffers(0), theirs.create_output_buffers(0)
    for sample in x:
        inputs[0].write(sample)
        theirs.run_by_index(0, inputs, outputs)
        want.append(read(outputs[0]))
    model = tgo.CompiledModel.from_file(MODEL, ours.HardwareAccelerator.GPU | ours.HardwareAccelerator.CPU)
    model.resize_input_tensor(0, x.shape, strict=False)
    outputs = model.create_output_buffers(0)
    model.run_by_index(0, [ours.TensorBuffer.create_from_host_memory(x)], outputs)
    assert_alike(read(outputs[0]), np.concatenate(want))


def grown(model):
    for position in range(2):
        model.resize_input_tensor(position, [3, 5])
    return model.create_input_buffers(0)


MISTAKES = {
    "no file": lambda model, x, y: type(model).from_file("missing.tflite"),
    "no model": lambda model, x, y: type(model).from_buffer(b"not a model at all"),
    "two kinds of options": lambda model, x, y: type(model).from_buffer(SUM, 1, None, litert.Options()),
    "signature": lambda model, x, y: model.get_input_tensor_details("other"),
    "signature index": lambda model, x, y: model.run_by_index(2, x, y),
    "input name": lambda model, x, y: model.create_input_buffer_by_name(KEY, "other"),
    "input index": lambda model, x, y: model.get_input_buffer_requirements(5),
    "too few inputs": lambda model, x, y: model.run_by_index(0, x[:1], y),
    "too few outputs": lambda model, x, y: model.run_by_name(KEY, {"a": x[0], "b": x[1]}, {"total": y[0]}),
    "small outputs": lambda model, x, y: model.run_by_index(0, grown(model), y),
    "input size": lambda model, x, y: model.run_by_index(0, [x[0].create_from_host_memory(np.ones(4, "f"))] * 2, y),
    "strict": lambda model, x, y: model.resize_input_tensor(0, [3, 6]),
    "negative size": lambda model, x, y: model.resize_input_tensor(0, [-1, 5]),
    "resizing no input": lambda model, x, y: model.resize_input_tensor_by_name(KEY, "other", [3, 5]),
    "writing too much": lambda model, x, y: x[0].write(np.ones(6, "f")),
    "writing doubles": lambda model, x, y: x[0].write(np.ones(2)),
    "writing a list": lambda model, x, y: x[0].write([1.0]),
    "reading too much": lambda model, x, y: x[0].read(6, "f"),
    "reading no type": lambda model, x, y: x[0].read(1, "other"),
    "a strided array": lambda model, x, y: x[0].create_from_host_memory(np.ones(6, "f")[::2]),
    "destroyed": lambda model, x, y: (x[0].destroy(), x[0].read(1, "f")),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_the_same_kind_of_error(mistake):
    def script(model):
        inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
        with pytest.raises((RuntimeError, ValueError)) as caught:
            MISTAKES[mistake](model, inputs, outputs)
        return isinstance(caught.value, ValueError)

    on_both(script, SUM)


def test_we_have_litert_s_methods_and_records():
    for name in "CompiledModel", "TensorBuffer":
        for method, function in inspect.getmembers(getattr(litert, name), inspect.isroutine):
            if not method.startswith("_"):
                got = inspect.signature(getattr(getattr(ours, name), method)).parameters
                assert [each for each in got if each != "load_options"] == list(inspect.signature(function).parameters)
    for name in "HardwareAccelerator", "CpuKernelMode":
        assert dict(getattr(ours, name).__members__) == dict(getattr(litert, name).__members__)
    for name in "CpuOptions", "GpuOptions", "EnvironmentOptions":
        assert_alike(dataclasses.asdict(getattr(ours, name)()), dataclasses.asdict(getattr(litert, name)()))


@pytest.mark.opencl
def test_it_takes_litert_s_own_records_and_the_keywords_of_load():
    options = litert.Options.create()
    options.cpu_options.kernel_mode = litert.CpuKernelMode.REFERENCE
    with litert.Environment.create() as environment:
        model = tgo.CompiledModel.from_file(MODEL, environment=environment, options=options, backend="opencl")
    assert "backend='opencl', arithmetic='reference'" in repr(model.model)
    assert (model.is_fully_accelerated(), model.environment) == (True, environment)
    assert not tgo.CompiledModel.from_file(MODEL, backend="reference").is_fully_accelerated()
    model.close()
    with pytest.raises(RuntimeError, match="is closed"):
        model.create_input_buffers(0)
