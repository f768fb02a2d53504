"""A convolution as one launch of matrix products."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from tflite_gpu_ops.backends.packing import PackedEpilogue
from tflite_gpu_ops.backends.spec import Argument, Call, Input, LaunchSpec, ceil_div
from tflite_gpu_ops.ir.operations import Layouts, Problem, Window

from .epilogue import epilogue_launch
from .tiling import MatrixTiling, Product

CHANNELS_LAST = Layouts()


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights as [planes or samples, groups, columns, depth]. The stored sizes may include padding."""

    weights: Argument
    stored_columns: int
    stored_depth: int
    column_stride: int
    depth_stride: int = 1
    planes: int = 1
    bias: Input | None = None
    weights_stride: int = 0  # between samples
    bias_stride: int = 0
    has_taps_inside: bool = False  # along the depth, as OIHW has

    @property
    def differs_by_sample(self) -> bool:
        return bool(self.weights_stride or self.bias_stride)


def geometry(window: Window, layouts: Layouts = CHANNELS_LAST) -> dict[str, Any]:
    return asdict(window) | asdict(layouts) | {"places": window.places, "pads": any(window.pads)}


def with_joined_taps(window: Window, groups: int) -> Window:
    """Where windows tile a line, as patches do, each one's taps along it are the channels of one wide pixel."""
    taps = window.kernel_width
    if groups > 1 or not window.tiles_lines or window.width % taps:
        return window
    return replace(window, width=window.width // taps, channels=window.channels * taps, kernel_width=1, stride_x=1)


def product_of(window: Window, groups: int, batch: int, itemsize: int, differs_by_sample: bool = False) -> Product:
    rows, count = (window.places, groups * batch) if differs_by_sample else (window.places * batch, groups)
    run = window.channels // groups
    return Product(
        rows, window.out_channels // groups, window.taps * run, itemsize, count, run * (not window.is_pointwise)
    )


def matrix_launch(
    problem: Problem,
    window: Window,
    groups: int,
    matrix: Matrix,
    epilogue: PackedEpilogue,
    tiling: MatrixTiling,
    is_pointwise: bool,
    x: Argument = Input(0),
    y: Argument = Call.OUTPUT,
    layouts: Layouts = CHANNELS_LAST,
) -> LaunchSpec:
    chunks = ceil_div(window.out_channels // groups, tiling.block_columns)
    sample_strips = ceil_div(window.places, tiling.block_rows) * matrix.differs_by_sample
    constants = geometry(window, layouts) | asdict(tiling)
    constants |= {name: n for name, n in vars(matrix).items() if isinstance(n, int)}
    # Few channels are gathered one by one. Unrolled, their places and masks become constants.
    steps = ceil_div(window.taps * window.channels // groups, tiling.block_depth)
    is_scattered = not is_pointwise and window.channels // groups % 2 == 1
    constants |= {
        "unrolled": steps if is_scattered and steps <= 8 else 1,
        "is_pointwise": is_pointwise,
        "has_head": False,
        "groups": groups,
        "group_columns": window.out_channels // groups,
        "group_depth": window.channels // groups,
        "depth": window.taps * window.channels // groups,
        "chunks": chunks,
        "sample_strips": sample_strips,
        "plane_size": groups * matrix.stored_columns * matrix.stored_depth * (matrix.planes > 1),
    }

    def blocks(samples: int) -> int:
        strips = samples * sample_strips or ceil_div(samples * window.places, tiling.block_rows)
        return strips * tiling.splits * groups * chunks

    more = matrix.weights, matrix.bias
    return epilogue_launch(
        problem,
        "convolution.matrix",
        constants,
        epilogue,
        blocks,
        tiling.warps,
        tiling.stages,
        x=x,
        y=y,
        more=more,
        channels=window.out_channels,
    )
