"""A problem of each kind and dtype, for tests that compile kernels without running them."""

import tflite_gpu_ops as tgo

from . import generators as make

_GENERATORS = (
    *(make.convolution, make.aligned_depthwise, make.fully_connected, make.residual_block, make.add),
    *(make.max_pool, make.average_pool, make.mean, make.softmax, make.quantize, make.dequantize),
)


def sample_problems():
    for generate in _GENERATORS:
        for dtype in make.DTYPES:
            loaded = tgo.load(generate(make.Generator(1, dtype)), backend="reference")._loaded
            yield from (node.problem for node in loaded.graph(loaded.declared_key()).nodes)
