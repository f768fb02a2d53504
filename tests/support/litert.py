"""LiteRT as the oracle. It always runs single samples, because it batches many files wrongly."""

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tflite_writer import ModelWriter

from .arm import RUNTIMES, ArmLiteRT
from .backends import launched_kernels, load


class LiteRT:
    def __init__(self, content, resolver=OpResolverType.BUILTIN_REF, keeps_tensors=False):
        self.interpreter = Interpreter(
            model_content=content,
            experimental_op_resolver_type=resolver,
            experimental_preserve_all_tensors=keeps_tensors,
        )
        self.interpreter.allocate_tensors()
        self.inputs = self.interpreter.get_input_details()
        self.output_indices = [details["index"] for details in self.interpreter.get_output_details()]

    def run(self, inputs, indices=None):
        """Inputs and results have one more axis in front than the file."""
        runs = []
        for sample in zip(*inputs, strict=True):
            for details, x in zip(self.inputs, sample, strict=True):
                self.interpreter.set_tensor(details["index"], np.asarray(x))
            self.interpreter.invoke()
            runs.append([self.interpreter.get_tensor(index) for index in indices or self.output_indices])
        return [np.stack(tensors) for tensors in zip(*runs, strict=True)]

    def random_inputs(self, rng, samples):
        return [random_array(rng, (samples, *details["shape"]), details["dtype"]) for details in self.inputs]


class Micro:
    def __init__(self, content):
        runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
        self.interpreter = runtime.Interpreter.from_bytes(content, arena_size=2**26)
        self.output_count = len(schema.ModelT.InitFromPackedBuf(content).subgraphs[0].outputs)

    def run(self, inputs):
        runs = []
        for sample in zip(*inputs, strict=True):
            for position, x in enumerate(sample):
                self.interpreter.set_input(np.array(x), position)
            self.interpreter.invoke()
            runs.append([self.interpreter.get_output(position) for position in range(self.output_count)])
        return [np.stack(tensors) for tensors in zip(*runs, strict=True)]


def runtime_for(arithmetic, content):
    """A fresh one, with its state reset."""
    if arithmetic == "micro":
        return Micro(content)
    if arithmetic in RUNTIMES:
        return ArmLiteRT(content, arithmetic)
    return LiteRT(content, OpResolverType.AUTO if arithmetic == "xnnpack" else OpResolverType.BUILTIN_REF)


def run_alone(arithmetic, content, calls):
    """For each call's batch of inputs, its outputs. Each sample goes through all calls on a runtime of its own."""
    sequences = [np.stack(steps, 1) for steps in zip(*calls, strict=True)]
    runs = [runtime_for(arithmetic, content).run(sample) for sample in zip(*sequences, strict=True)]
    return list(zip(*(np.stack(outputs, 1) for outputs in zip(*runs, strict=True)), strict=True))


def with_shapes(content):
    """Generated models leave shapes to be inferred. XNNPACK and tflite-micro need them declared."""
    writer = ModelWriter()
    writer.model = schema.ModelT.InitFromPackedBuf(content)
    tensors = writer.model.subgraphs[0].tensors
    for details in LiteRT(content).interpreter.get_tensor_details():
        if details["index"] < len(tensors):
            tensors[details["index"]].shape = details["shape"]
    return writer.content()


def random_array(rng, shape, dtype):
    dtype = str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    if np.dtype(dtype) == bool:
        return rng.random(shape) < 0.5
    if np.dtype(dtype).itemsize > 2:  # small enough to multiply
        return rng.integers(0 if np.dtype(dtype).kind == "u" else -300, 300, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def assert_same(got, want, tolerance=1e-5):
    """Integers are equal. Floats are within `tolerance` of the largest finite value."""
    got, want = got.cpu().numpy(), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if want.dtype.kind not in "fc" or tolerance == 0:
        np.testing.assert_array_equal(got, want)
    else:
        np.testing.assert_allclose(got, want, 0, tolerance * np.abs(want[np.isfinite(want)]).max(initial=1e-30))


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def check_against_litert(content, backend, inputs=None, samples=3, tolerance=1e-5, oracle=None, **options):
    """Runs a batch on both sides, and returns the names of the kernels that ran here."""
    oracle = oracle or LiteRT(content)
    inputs = inputs or oracle.random_inputs(np.random.default_rng(0), samples)
    with launched_kernels() as kernels:
        results = as_tuple(load(content, backend, **options)(*map(torch.from_numpy, inputs)))
    for got, want in zip(results, oracle.run(inputs), strict=True):
        assert_same(got, want, tolerance)
    return kernels
