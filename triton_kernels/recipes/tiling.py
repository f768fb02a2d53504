"""Chooses the tiles of a matrix product."""

from dataclasses import dataclass

from tflite_gpu_ops.recipe import Target, ceil_div, power_of_two, round_up


@dataclass(frozen=True)
class MatrixTiling:
    block_rows: int
    block_columns: int
    block_depth: int
    warps: int = 4
    stages: int = 3

    def __str__(self) -> str:
        return f"tiles of {self.block_rows}x{self.block_columns}x{self.block_depth}"


@dataclass(frozen=True)
class Product:
    """`count` independent products of [rows, depth] and [depth, columns]."""

    rows: int
    columns: int
    depth: int
    itemsize: int
    count: int = 1
    run: int = 0  # the depth comes in contiguous runs of this length, if not in one


def choose_tiling(product: Product, target: Target) -> MatrixTiling:
    return MatrixTiling(64, min(max(power_of_two(product.columns), 16), 64), 32)


def packed_int8_tiling(product: Product, target: Target) -> MatrixTiling:
    """For a model's integer layers, whose epilogue and padding want smaller tiles."""
    rows, columns, depth = product.rows, product.columns, product.depth
    widths = (64, 32, 16) if rows * columns > 64 * 64 * target.processors else (32, 16)
    width = min(widths, key=lambda width: round_up(columns, width) * (1 + 12 / width))
    rows_per_processor = rows * ceil_div(columns, width) / target.processors
    height = 128 if rows_per_processor > 256 else 64 if widths[0] == 64 else 16
    if depth <= 32 and width <= 32 and rows_per_processor > 4096:
        return MatrixTiling(256, width, 32)
    if (depth < 128 and depth % 64) or product.run:
        return MatrixTiling(height, width, 32)
    return MatrixTiling(height, width, 128 if depth >= 384 else 64)
