"""Puts a back end's problem to the selectors, which speak TFLite's terms."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import selectors
from ..ir.dtypes import is_floating
from ..ir.indexing import Shape
from ..ir.operations import Concat, Convolution, DynamicConvolution, FcFcAdd, Problem, Softmax, Window
from ..selectors import ConcatVariant, ConvolutionKernel, GenericParams, GpuInfo, Hints
from ..selectors.concat import AXES
from ..selectors.convolution import ConvolutionProblem


@dataclass(frozen=True)
class VendorRules:
    gpu: GpuInfo = GpuInfo()
    hints: Hints = Hints()
    are_binding: bool = False  # the user described the GPU, so what was measured on the real one does not apply

    @property
    def fuses_fc_fc_add(self) -> bool:
        return selectors.fc_fc_add_fuses(self.gpu, self.hints)

    def convolution(
        self, op: Convolution | DynamicConvolution, problem: Problem, batch: int, takes_winograd: bool = True
    ) -> ConvolutionKernel:
        described = _convolution_problem(op.window, op.groups, problem.inputs[0].dtype, batch)
        if isinstance(op, DynamicConvolution) and not problem.inputs[1].shared:
            return selectors.select_convolution_with_dynamic_weights(self.gpu, **described)
        if takes_winograd:
            return selectors.choose_convolution(self.gpu, self.hints, **described)
        return selectors.select_convolution(self.gpu, **described)

    def allows_winograd(self, op: Convolution | DynamicConvolution) -> bool:
        """Whether the window and the hints do, at any size."""
        described = _convolution_problem(op.window, op.groups, op.epilogue.dtype, 1)
        return not self.hints.no_winograd and ConvolutionProblem(**described).suits_winograd

    def generic_params(self, window: Window, groups: int, dtype: np.dtype, batch: int, matrices: int) -> GenericParams:
        """`matrices` counts the products in a sample that have weights of their own, if any do."""
        described = _convolution_problem(window, groups, dtype, batch)
        described["height"] *= matrices or 1
        return selectors.generic_convolution_params(self.gpu, per_row_weights=matrices > 0, **described)

    def softmax_is_cooperative(self, op: Softmax, problem: Problem) -> bool:
        pixels = problem.output.size // op.width // (problem.output.shape[0] if len(problem.output.shape) > 1 else 1)
        return selectors.softmax_is_cooperative(self.gpu, width=pixels, channels=op.width)

    def concat(self, op: Concat, problem: Problem) -> ConcatVariant:
        """Axes count from the last, which is the channels."""
        before_last = len(problem.output.shape) - 1 - op.axis
        if before_last >= len(AXES):
            return ConcatVariant.UNSUPPORTED
        shapes = [_four_axes(operand.shape) for operand in problem.inputs]
        return selectors.select_concat(self.gpu, axis=AXES[-1 - before_last], shapes=shapes)

    def describe(self, problem: Problem, batch: int) -> str | None:
        """What TFLite's delegate would run, where it has a choice."""
        match op := problem.operation:
            case Convolution() | DynamicConvolution() if not op.is_depthwise and op.window.height * op.window.width > 1:
                return self.convolution(op, problem, batch)
            case Softmax():
                return "softmax_1x1" if self.softmax_is_cooperative(op, problem) else "softmax"
            case Concat():
                return self.concat(op, problem)
            case FcFcAdd():
                return "fc_fc_add"
        return None


def _convolution_problem(window: Window, groups: int, dtype: np.dtype, batch: int) -> dict[str, Any]:
    return {
        "batch": batch * window.images,
        "height": window.out_height,
        "width": window.out_width,
        "in_channels": window.channels,
        "out_channels": window.out_channels,
        "kernel": (window.kernel_height, window.kernel_width),
        "stride": (window.stride_y, window.stride_x),
        "dilation": (window.dilation_y, window.dilation_x),
        "padding": window.pads,
        "groups": groups,
        "precision": "f32_f16" if is_floating(dtype) and dtype.itemsize == 2 else "f32",
    }


def _four_axes(shape: Shape) -> Shape:
    return math.prod(shape[:-3]), *(1, 1, *shape)[-3:]
