"""Files from today's converter and quantizer, through each signature.

A dynamic-range layer turns a last place of its input into a whole step. So both sides get LiteRT's own input to each
such layer, and what each side would have fed it is compared as one more output.
"""

import copy

import numpy as np
import pytest
import scipy.linalg
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers
from tflite_writer import ModelWriter

from .support.backends import HAS_GPU, load
from .support.litert import assert_same, random_array

FILES = """
    bert_a8w8 bert_dyn4b32 bert_dyn8 cnn_pt2e efficientnet_a8w8 llama_dyn2 llama_dyn4b32 llama_wo4 llamagpu_dyn8
    mlp_a8w4 mlp_fp16 mlp_hadamard4 mlp_oscar4 mlp_wo8 mobilenetv3_a8w8 mobilenetv3_dyn8 resnet18_a16w8 vit_a16w8
    vit_a8w8 vit_dyn8 vit_float
""".split()  # noqa: SIM905
Op, Type = schema.BuiltinOperator, schema.TensorType
LAYERS = Op.FULLY_CONNECTED, Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.BATCH_MATMUL


def opened(content):
    writer = ModelWriter()
    writer.model = model = schema.ModelT.InitFromPackedBuf(content)
    model.buffers = [
        schema.BufferT(np.frombuffer(content, "u1", x.size, x.offset)) if x.size else x for x in model.buffers
    ]
    return writer


def number_of(writer, operator):
    code = writer.model.operatorCodes[operator.opcodeIndex]
    return max(code.builtinCode, code.deprecatedBuiltinCode)


def tapped(content, is_fed):
    """Both ends of each dynamic-range layer become outputs. If it `is_fed`, the layer reads an input of its own."""
    writer = opened(content)
    for signature in writer.model.signatureDefs:
        subgraph = writer.model.subgraphs[signature.subgraphIndex]
        tensors = subgraph.tensors
        for operator in subgraph.operators:
            types = [tensors[index].type for index in operator.inputs[:2]]
            if number_of(writer, operator) not in LAYERS or types[0] != Type.FLOAT32 or types[1] == Type.FLOAT32:
                continue
            x, y = operator.inputs[0], operator.outputs[0]
            for name, index in (f"before_{x}", x), (f"after_{y}", y):
                if index not in subgraph.outputs:
                    signature.outputs.append(schema.TensorMapT(name, index))
                    subgraph.outputs = [*subgraph.outputs, index]
            if is_fed:
                name = next(end.name for end in signature.outputs if end.tensorIndex == x)
                signature.inputs.append(schema.TensorMapT(f"{name}/{y}", len(tensors)))
                subgraph.inputs = [*subgraph.inputs, len(tensors)]
                tensors.append(copy.copy(tensors[x]))
                operator.inputs = [len(tensors) - 1, *operator.inputs[1:]]
    return writer


def decompose_rotations(writer):
    """LiteRT's reference resolver lacks the custom operator, so a product with its matrix stands in."""
    subgraph = writer.subgraph = writer.model.subgraphs[0]
    operators, subgraph.operators = subgraph.operators, []
    for operator in operators:
        if number_of(writer, operator) != Op.CUSTOM:
            subgraph.operators.append(operator)
            continue
        size = flexbuffers.Loads(bytes(operator.customOptions))["hadamard_size"]
        runs = subgraph.tensors[operator.inputs[0]].shape[-1] // size
        matrix = writer.constant(np.kron(np.eye(runs), scipy.linalg.hadamard(size) / size**0.5).astype(np.float32))
        writer.operator("FULLY_CONNECTED", [operator.inputs[0], matrix, -1], operator.outputs[0], keepNumDims=True)
    for code in writer.model.operatorCodes:
        if code.builtinCode == Op.CUSTOM:
            code.builtinCode, code.deprecatedBuiltinCode, code.customCode = Op.ADD, Op.ADD, None


def oracle_for(name, content, arithmetic):
    writer, resolver = tapped(content, is_fed=False), OpResolverType.AUTO
    if arithmetic == "reference":
        decompose_rotations(writer)
        resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if "b32" in name else OpResolverType.BUILTIN_REF
    return Interpreter(model_content=writer.content(), experimental_op_resolver_type=resolver)


def sample_for(rng, runner):
    sample, start = {}, rng.integers(40)
    for name, details in runner.get_input_details().items():
        shape, dtype = details["shape"], details["dtype"]
        sample[name] = random_array(rng, shape, dtype)
        if name == "input_pos":
            sample[name] = np.arange(start, start + shape[0], dtype=dtype)
        elif name == "mask" and dtype == np.float32:
            sample[name] = np.where(rng.random(shape) < 0.3, -1e4, 0).astype(dtype)
        elif dtype == np.int32:  # tokens, or a mask
            sample[name] = rng.integers(0, 500 if name in ("args_0", "tokens") else 2, shape, dtype)
    return sample


@pytest.mark.parametrize("arithmetic", ["reference", "xnnpack"])
@pytest.mark.parametrize("name", FILES)
def test_each_signature_gives_litert_s_results(data, name, arithmetic):
    content, rng = (data / "converted" / f"{name}.tflite").read_bytes(), np.random.default_rng(0)
    oracle = oracle_for(name, content, arithmetic)
    model = load(tapped(content, is_fed=True).content(), "auto" if HAS_GPU else "reference", arithmetic=arithmetic)
    for key, signature in model.signatures.items():
        runner = oracle.get_signature_runner(key)
        samples = [sample_for(rng, runner) for _ in range(2)]
        wanted = [runner(**sample) for sample in samples]
        known = [want | sample for want, sample in zip(wanted, samples, strict=True)]
        batch = {
            x.name: torch.from_numpy(np.stack([each[x.name.partition("/")[0]] for each in known]))
            for x in signature.inputs
        }
        together, alone = signature(**batch), signature(**{name: x[1] for name, x in batch.items()})
        for output in wanted[0]:
            got = [y if len(wanted[0]) == 1 else y[output] for y in (together, alone)]
            for y, want in zip((*got[0], got[1]), (*wanted, wanted[1]), strict=True):
                assert_same(y, want[output], 1e-5 if output.startswith("after") else 1e-4)


@pytest.mark.parametrize("name", ["llama_dyn4b32", "mlp_hadamard4", "vit_a16w8"])
def test_no_step_is_plain_torch(data, name):
    model = load(data / "converted" / f"{name}.tflite", "triton", arithmetic="xnnpack")
    assert {step.backend for key in model.signatures for step in model.steps(signature=key)} == {"triton"}


@pytest.mark.parametrize("name", ["vit_a8w8", "bert_a8w8", "vit_a16w8", "llama_dyn4b32", "llamagpu_dyn8"])
def test_each_softmax_is_part_of_a_fused_attention(data, name):
    model = load(data / "converted" / f"{name}.tflite", "triton")
    for key in model.signatures:
        assert {step.kernel for step in model.steps(signature=key) if "SOFTMAX" in step.operators} == {"attention"}
