"""Hand-written kernels for 8-bit convolutions on NVIDIA GPUs, sm_75 and later. NVRTC compiles them."""

from dataclasses import replace
from types import ModuleType

import torch

from ...ir.operations import Attention, Convolution, Copy, Fused, InvertedResidual, Lookup, Pool, Problem, SqueezeExcite
from ..compiled import CompiledKernel
from ..nvidia.kernel import Binary, load_binary
from ..spec import MAX_TENSOR_BYTES, KernelSpec, Scratch, Target, fits_32_bits
from . import (
    attention,
    block,
    block_tiling,
    convolution,
    depthwise,
    depthwise_lines,
    excite,
    floats,
    halves,
    interleave,
    lookup,
    pool,
    wgmma,
)
from .compiler import CudaFunction, cubin_of
from .layer import Layer
from .tuning import tuned
from .wgmma_cost import best_wgmma_tiling


def select(target: Target, problem: Problem, batch: int) -> CompiledKernel | None:
    if kernel := halves.select(target, problem, batch) or floats.select(target, problem, batch):
        return kernel
    layers = served_layers(problem)
    if isinstance(problem.operation, Pool):
        spec = pool.spec(problem.operation, problem, batch, target)
    elif isinstance(problem.operation, Fused):
        spec = lookup.region_spec(problem, batch, target)
    elif isinstance(problem.operation, Lookup):
        spec = lookup.spec(problem.operation, problem, target)
    elif isinstance(problem.operation, Copy):
        spec = interleave.spec(problem.operation, problem)
    elif isinstance(problem.operation, Attention):
        spec = attention.spec(problem.operation, problem, batch, target)
    elif isinstance(problem.operation, SqueezeExcite):
        spec = _excite_spec(problem.operation, problem, batch, target)
    elif not layers:
        spec = _grouped_spec(problem, batch, target)
    elif len(layers) == 1 and not _has_large_filters(layers[0]):
        spec = _layer_spec(layers[0], batch, target)
    else:
        spec = block_spec(layers, batch, target, tuned(block_tiling.choice(layers, batch, target), target))
    return CompiledKernel("cuda", problem, spec, target, CudaFunction) if spec else None


def try_out(target: Target, device: torch.device) -> None:
    """This raises unless NVRTC is there and knows the GPU, and the driver takes its code."""
    load_binary(Binary(cubin_of('extern "C" __global__ void trial() {}', target), "trial", 32), device)


def served_layers(problem: Problem) -> list[Layer]:
    """With scratch between them. There are none unless the kernels serve all."""
    op, layers = problem.operation, []
    if not isinstance(op, Convolution | InvertedResidual) or not fits_32_bits(problem):
        return []
    *inner, last = op.layers if isinstance(op, InvertedResidual) else [op]
    layer = Layer(last, problem.inputs[0].dtype, slot=problem.slot)
    for each in inner:
        own = Layer(each, layer.x_dtype, layer.x)
        between = Scratch(each.window.places * each.window.out_channels, own.y_dtype)
        layers.append(replace(own, y=between))
        layer = replace(layer, x_dtype=own.y_dtype, x=between)
    layers.append(layer)
    if isinstance(op, InvertedResidual) and op.inner_size > MAX_TENSOR_BYTES:
        return []
    if not inner and layer.is_served and depthwise_lines.supports(layer):
        return layers
    are_served = all(each.is_served and (each.op.groups == 1 or depthwise.supports(each)) for each in layers)
    return layers if are_served and (len(layers) == 1 or block.Block.of(layers).is_served) else []


def kernel_of(layer: Layer) -> ModuleType:
    if layer.op.groups == 1:
        return convolution
    return depthwise if depthwise.supports(layer) else depthwise_lines


def block_spec(layers: list[Layer], batch: int, target: Target, tiling: block.Tiling) -> KernelSpec:
    whole = block.Block.of(layers)
    if tiling.chunks and whole.project:
        return _followed(block.spec(replace(whole, project=None), tiling), whole.project, batch, target)
    if tiling.rows:
        return block.spec(whole, tiling)
    if len(layers) == 1:
        return _layer_spec(layers[0], batch, target)
    launches = [_layer_spec(layer, batch, target).launches[0] for layer in layers]
    return KernelSpec("layers", "a kernel for each layer, which is faster here than one for all", launches)


def _has_large_filters(layer: Layer) -> bool:
    """Such a depthwise layer may be faster on tensor cores, even alone."""
    return depthwise.supports(layer) and layer.op.window.taps > 25 and block.Block.of([layer]).is_served


def _excite_spec(op: SqueezeExcite, problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    if not excite.is_served(op, problem):
        return None
    tiling = tuned(excite.choice(op, batch, target), target)
    projection = excite.projection_of(op, problem) if op.projection else None
    spec = excite.spec(op, problem.inputs[0].dtype, projection, tiling)
    return _followed(spec, projection, batch, target) if projection and not tiling.projects else spec


def _followed(spec: KernelSpec, projection: Layer, batch: int, target: Target) -> KernelSpec:
    launches = [*spec.launches, *_layer_spec(projection, batch, target).launches]
    return KernelSpec(spec.name, f"{spec.why}, then the projection", launches)


def _layer_spec(layer: Layer, batch: int, target: Target) -> KernelSpec:
    if tiling := best_wgmma_tiling(layer, batch, target):
        return wgmma.spec(layer, tiling, target)
    kernel = kernel_of(layer)
    return kernel.spec(layer, tuned(kernel.choice(layer, batch, target), target))


def _grouped_spec(problem: Problem, batch: int, target: Target) -> KernelSpec | None:
    """Only the wgmma kernel takes groups of several channels."""
    op = problem.operation
    if not (isinstance(op, Convolution) and op.groups > 1 and not op.is_depthwise and fits_32_bits(problem)):
        return None
    layer = Layer(op, problem.inputs[0].dtype, slot=problem.slot)
    tiling = best_wgmma_tiling(layer, batch, target) if layer.is_served else None
    return wgmma.spec(layer, tiling, target) if tiling else None
