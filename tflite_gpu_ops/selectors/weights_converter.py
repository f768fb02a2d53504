"""How weights that arrive at run time are packed for the generic convolution."""

from typing import Any, NamedTuple

from .device import GpuInfo
from .generic_tuning import generic_convolution_params
from .weights import WeightLayout


class WeightsDescription(NamedTuple):
    layout: WeightLayout
    output_group: int  # output slices are padded to a multiple of it


class WeightsConverter(NamedTuple):
    source: WeightLayout
    layout: WeightLayout
    output_group: int


def weights_description(gpu: GpuInfo, *, batched_matmul: bool = False, **problem: Any) -> WeightsDescription:
    """A batched matmul is a 1x1 convolution whose height counts the matrices, and whose width is their rows."""
    if problem.get("groups", 1) != 1:
        raise ValueError("TFLite's delegate takes no groups with run-time weights")
    params = generic_convolution_params(gpu, per_row_weights=batched_matmul, **problem)
    return WeightsDescription(params.weight_layout, params.block[2])


def select_weights_converter(gpu: GpuInfo, *, batched_matmul: bool = False, **problem: Any) -> WeightsConverter:
    source = WeightLayout.HWIO if batched_matmul else WeightLayout.OHWI
    return WeightsConverter(source, *weights_description(gpu, batched_matmul=batched_matmul, **problem))
