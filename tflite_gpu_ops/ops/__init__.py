"""TFLite's GPU operators for torch tensors. Importing this registers them as `torch.ops.tflite_gpu.*`."""

from .concat import cat
from .convolution import conv2d
from .dispatch import recorded_kernels, use_backend
from .fully_connected import fc_fc_add, fc_fc_add_int8
from .gemm import quantized_gemm
from .matmul import bmm
from .normalization import softmax

__all__ = [
    "bmm",
    "cat",
    "conv2d",
    "fc_fc_add",
    "fc_fc_add_int8",
    "quantized_gemm",
    "recorded_kernels",
    "softmax",
    "use_backend",
]
