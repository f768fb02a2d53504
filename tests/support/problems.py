"""A problem of each kind and dtype, for tests that compile kernels without running them."""

from unittest import mock

import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.placement import Placement
from tflite_gpu_ops.runtime.model import runner_of

from . import generators as make
from .calls import CALLS

_GENERATORS = (
    *(make.convolution, make.aligned_depthwise, make.fully_connected, make.residual_block, make.add),
    *(make.max_pool, make.average_pool, make.mean, make.softmax, make.quantize, make.dequantize),
)


def model_problems():
    for generate in _GENERATORS:
        for dtype in make.DTYPES:
            arithmetic = "xnnpack" if dtype == "int8" else "reference"
            model = tgo.load(generate(make.Generator(1, dtype)), backend="reference", arithmetic=arithmetic)
            yield from ((node.problem, 4096) for node in runner_of(model).declared_program.graph.nodes if node.problem)


def operator_problems():
    with mock.patch.object(Placement, "select", autospec=True, side_effect=Placement.select) as select:
        for call in CALLS.values():
            for batch, dtype in (1, torch.float32), (200, torch.bfloat16):
                call.function(
                    *(x.cpu().to(dtype) if x.is_floating_point() else x.cpu() for x in call.make_arguments(batch))
                )
    return [made.args[1:] for made in select.call_args_list]
