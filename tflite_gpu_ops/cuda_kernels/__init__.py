"""Hand-written kernels for 8-bit convolutions on NVIDIA GPUs, sm_80 and later. CuPy compiles them."""

from dataclasses import replace
from types import ModuleType

from ..operations import Block, Convolution, Problem
from ..pipeline import Pipeline
from ..recipe import MAX_TENSOR_BYTES, Recipe, Scratch, Target, fits_32_bits
from . import block, convolution, depthwise
from .compiler import CudaFunction
from .layer import Layer
from .tuning import tuned


def select(target: Target, problem: Problem, batch: int) -> Pipeline | None:
    if not (layers := served_layers(problem)):
        return None
    if len(layers) == 1:
        recipe = _layer_recipe(layers[0], batch, target)
    else:
        recipe = block_recipe(layers, batch, target, tuned(block.choice(layers, batch, target), target))
    return Pipeline("cuda", problem, recipe, target, CudaFunction)


def served_layers(problem: Problem) -> list[Layer]:
    """With scratch between them. There are none unless the kernels serve all."""
    op, layers = problem.operation, []
    if not isinstance(op, Convolution | Block) or not fits_32_bits(problem):
        return []
    *inner, last = op.layers if isinstance(op, Block) else [op]
    layer = Layer(last, problem.inputs[0].dtype, slot=problem.slot)
    for each in inner:
        own = Layer(each, layer.x_dtype, layer.x)
        between = Scratch(each.window.places * each.window.out_channels, own.y_dtype)
        layers.append(replace(own, y=between))
        layer = replace(layer, x_dtype=own.y_dtype, x=between)
    layers.append(layer)
    if isinstance(op, Block) and op.inner_size > MAX_TENSOR_BYTES:
        return []
    are_served = all(each.is_served and (each.op.groups == 1 or depthwise.serves(each)) for each in layers)
    return layers if are_served and (len(layers) == 1 or block.serves(layers)) else []


def kernel_of(layer: Layer) -> ModuleType:
    return convolution if layer.op.groups == 1 else depthwise


def block_recipe(layers: list[Layer], batch: int, target: Target, tiling: block.Tiling) -> Recipe:
    if tiling.rows:
        return block.recipe(layers, tiling)
    passes = [_layer_recipe(layer, batch, target).passes[0] for layer in layers]
    return Recipe("layers", "a kernel for each layer, which is faster here than one for all", passes)


def _layer_recipe(layer: Layer, batch: int, target: Target) -> Recipe:
    kernel = kernel_of(layer)
    return kernel.recipe(layer, tuned(kernel.choice(layer, batch, target), target))
