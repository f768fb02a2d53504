"""A problem of each kind and dtype, for tests that compile kernels without running them."""

from dataclasses import replace
from unittest import mock

import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.backends.placement import Placement
from tflite_gpu_ops.ir.operations import Layouts, NchwConvolution
from tflite_gpu_ops.ops import dispatch
from tflite_gpu_ops.runtime.model import runner_of

from . import attention, networks
from . import generators as make
from .backends import load_on_cpu
from .calls import CALLS
from .cases import CASES
from .loops import greedy_decoder
from .low_bit import blockwise, dynamic_layer
from .sketch import Sketch

_GENERATORS = (
    *(make.convolution, make.aligned_depthwise, make.fully_connected, make.residual_block, make.add),
    *(make.average_pool, make.mean, make.softmax, make.quantize, make.dequantize),
)


def _files():
    for generate in _GENERATORS:
        for dtype in make.DTYPES:
            yield generate(make.Generator(1, dtype)), {"arithmetic": "xnnpack" if dtype == "int8" else "reference"}
    for key in ("GATHER", "int8", "gather"), ("ARG_MAX", "uint8", "arg_extreme"):
        yield CASES[key](make.Generator(1, key[1]), key[0]), {}
    yield networks.inverted_residual(make.Generator(1, "uint8"), (9, 28), (24, 48, 24), 1, 1, "SAME"), {}
    yield networks.squeeze_excite(make.Generator(1, "int8"), (1, 6, 6, 32), 8, 16), {}
    g = make.Generator(1, "int8")
    x = g.activation((1, 8, 8, 8), 0.05)
    yield g.done([x], g.filtered("DEPTHWISE_CONV_2D", x, (1, 9, 9, 8), 3, depthMultiplier=1, **networks.SAME)), {}
    yield networks.segmenter(), {"precision": "float16"}
    s = Sketch(0, "float32")
    y = s.convolution(s.depthwise(s.silu(s.convolution(s.convolution(s.input((1, 8, 8, 3)), 8, 3, 2), 24, 1))), 8, 1)
    yield s.finish(s.convolution(y, 8, 3)), {"precision": "float16"}
    yield networks.resized("uint8", 21, "ARG_MAX"), {}
    yield networks.detector("uint8", 300, 0.1), {}
    yield greedy_decoder(), {}
    g = make.Generator(0, "float32")
    x, weights = g.tensor((1, 64), "float32"), blockwise(g, (16, 64), 4, 32)[0]
    yield g.done([x], g.operator("FULLY_CONNECTED", [x, weights, -1], g.tensor((1, 16), "float32"))), {}
    s = Sketch(0, "int16")
    yield s.finish(s.depthwise(s.convolution(s.input((1, 8, 8, 32)), 32, 3))), {}
    s = Sketch(0, "int8")
    pooled = s.operator_on("MAX_POOL_2D", [s.input((1, 8, 8, 64))], filterHeight=3, filterWidth=3, **networks.SAME)
    yield s.finish(s.convolution(pooled, 128, 3)), {}
    s = Sketch(0, "int8")
    pooled = s.operator_on("AVERAGE_POOL_2D", [s.input((1, 8, 8, 64))], filterHeight=2, filterWidth=2, **networks.SAME)
    yield s.finish(pooled, s.batch_norm(s.input((1, 8, 8, 64))), s.transpose(s.input((3, 20, 24)), [1, 2, 0])), {}
    s = Sketch(0, "float32")
    yield s.finish(dynamic_layer(s, s.unary("GELU", dynamic_layer(s, s.input((32, 32)), 32)), 16)), {}
    yield attention.text("float32", 1, 16, 16, 16, 16), {}
    yield attention.text("int8", 1, 16, 16, 16, 16), {"arithmetic": "xnnpack"}
    yield attention.text("int8", 1, 16, 16, 16, 16), {}
    yield attention.grouped("int16", 1, 1, 1, 16, 300), {}
    for dtype in "float32", "int8":
        s = Sketch(0, dtype)
        yield s.finish(s.transpose(s.input((3, 20, 24)), [2, 0, 1])), {}
        s = Sketch(0, dtype)
        yield s.finish(s.slice(s.input((3, 20, 24)), 2, 1, 16)), {}
        s = Sketch(0, dtype)
        product = s.matmul(s.layer_norm(s.input((3, 20, 24)), [2]), s.input((3, 24, 17)))
        yield s.finish(s.binary("MUL", s.unary("TANH", product), s.weights((17,)))), {}


def model_problems(select):
    """Those that are left when graphs are optimized for that back end."""
    for content, options in _files():
        graph = runner_of(load_on_cpu(content, {"any": select}, **options)).declared_program.graph
        yield from ((node.problem, 4096) for node in graph.nodes if node.problem)
    graph = runner_of(
        load_on_cpu(attention.grouped("float32", 1, 1, 1, 16, 256), {"any": select})
    ).declared_program.graph
    yield graph.nodes[-1].problem, 1  # so few rows share out their keys
    s = Sketch(0, "float32")
    content = s.finish(dynamic_layer(s, s.input((1, 256)), 256))
    yield runner_of(load_on_cpu(content, {"any": select})).declared_program.graph.nodes[-1].problem, 1  # it quantizes


def operator_problems():
    dispatch._kernel.cache_clear()  # a call that was made before would select nothing
    with mock.patch.object(Placement, "select", autospec=True, side_effect=Placement.select) as select:
        for call in CALLS.values():
            for batch, dtype in (1, torch.float32), (200, torch.bfloat16):
                call.function(
                    *(x.cpu().to(dtype) if x.is_floating_point() else x.cpu() for x in call.make_arguments(batch))
                )
        for generate in make.convolution, make.aligned_depthwise:
            net = tgo.Trainable(generate(make.Generator(1, "uint8")), device="cpu")
            net(torch.zeros(net.inputs[0].shape))
        tgo.ops.conv2d(torch.ones(1, 256, 8, 8).half(), torch.ones(64, 256, 3, 3).half())  # programs share its tile
        count = select.call_count
        for name in "auto", "constants", "winograd":
            tgo.ops.conv2d(torch.ones(1, 8, 8, 8).half(), torch.ones(8, 8, 3, 3).half(), padding=1, algorithm=name)
    problems = [made.args[1:] for made in select.call_args_list]
    return problems[:count] + [
        (replace(problem, operation=NchwConvolution(problem.operation, Layouts(True, True))), batch)
        for problem, batch in problems[count:]
    ]
