"""What TFLite's GPU delegate chooses on each vendor's GPU. These are pure functions, and import no torch."""

from .concat import ConcatVariant, select_concat
from .convolution import (
    ConvolutionKernel,
    ConvolutionProblem,
    choose_convolution,
    select_convolution,
    select_convolution_for_batched_matmul,
    select_convolution_for_winograd,
    select_convolution_with_dynamic_weights,
    winograd_recommended,
)
from .device import GpuInfo, Hints, Vendor
from .fc_fc_add import fc_fc_add_fuses, fc_fc_add_weight_storage, fc_fc_add_work_group
from .generic_tuning import GenericParams, generic_convolution_params
from .softmax import softmax_is_cooperative, softmax_work_group
from .weights import WeightLayout, WeightStorage
from .weights_converter import WeightsConverter, WeightsDescription, select_weights_converter, weights_description

__all__ = [
    "ConcatVariant",
    "ConvolutionKernel",
    "ConvolutionProblem",
    "GenericParams",
    "GpuInfo",
    "Hints",
    "Vendor",
    "WeightLayout",
    "WeightStorage",
    "WeightsConverter",
    "WeightsDescription",
    "choose_convolution",
    "fc_fc_add_fuses",
    "fc_fc_add_weight_storage",
    "fc_fc_add_work_group",
    "generic_convolution_params",
    "select_concat",
    "select_convolution",
    "select_convolution_for_batched_matmul",
    "select_convolution_for_winograd",
    "select_convolution_with_dynamic_weights",
    "select_weights_converter",
    "softmax_is_cooperative",
    "softmax_work_group",
    "weights_description",
    "winograd_recommended",
]
