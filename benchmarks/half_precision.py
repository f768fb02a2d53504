"""Float models with precision="float16", beside torch.compile of the same network in float16."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from measure import DEVICE, as_graph, copy_bandwidth, floors, print_steps, seconds, warm_caches
from records import Run, gpu_name, make_parser

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.model import runner_of
from tflite_gpu_ops.tools.models import as_tuple

BATCH = 256


def images_for(model: tgo.Model) -> torch.Tensor:
    """Smooth noise from 0 to 1."""
    _, height, width, channels = model.inputs[0].shape
    coarse = torch.rand(BATCH, channels, height // 8, width // 8, generator=torch.Generator().manual_seed(0))
    fine = torch.nn.functional.interpolate(coarse.to(DEVICE), (height, width), mode="bilinear")
    return fine.movedim(1, 3).contiguous()


@torch.no_grad()
def peer(path: Path, x: torch.Tensor) -> Callable[[], object]:
    """The file's layout is channels-last, so its permutations to NCHW move nothing. It gets its input as float16."""
    torch.backends.cudnn.benchmark = True
    network = tgo.to_torch(path).to(DEVICE, torch.half, memory_format=torch.channels_last).requires_grad_(False)
    return functools.partial(torch.compile(network, dynamic=False, fullgraph=True), x.half())


def warm(path: Path, is_peer: bool) -> None:
    model = tgo.load(path, precision="float16")
    peer(path, images_for(model))() if is_peer else model(images_for(model))


def error(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> list[float]:
    """The mean and the largest of the worst output, as shares of its range."""
    pairs = zip(results, expected, strict=True)
    shares = [(got - want).abs() / (want.max() - want.min()) for got, want in pairs]
    return [max(map(statistic, shares)).item() for statistic in (torch.mean, torch.max)]


def main() -> None:
    parser = make_parser(__doc__, compiles=True)
    parser.add_argument("models", nargs="+", type=Path, help="float files that take one image")
    parser.add_argument("--steps", action="store_true", help="list each step beside its floor")
    options = parser.parse_args()
    bandwidth = copy_bandwidth()
    run = Run("half_precision", options, gpu_name(), bandwidth)
    warm_caches(warm, [(path, is_peer) for path in options.models for is_peer in {not options.quick, False}])
    for path in options.models:
        model, single = tgo.load(path, precision="float16"), tgo.load(path)
        x = images_for(model)
        expected = as_tuple(single(x))
        ours = seconds(functools.partial(model, x), 10) * 1e6
        compiled = compiled_error = None
        if not options.quick:
            call = peer(path, x)
            compiled_error = error(as_tuple(call()), expected)
            compiled = seconds(as_graph(call), 10) * 1e6
        run.add(
            model=path.stem,
            ours_us=ours,
            compiled_us=compiled,
            float32_us=seconds(functools.partial(single, x), 10) * 1e6,
            floor_us=sum(floors(runner_of(model).declared_program, BATCH, bandwidth)) * 1e6,
            speedup=compiled and compiled / ours,
            our_error=error(as_tuple(model(x)), expected),
            compiled_error=compiled_error,
        )
        if options.steps:
            print_steps(model, BATCH, bandwidth)


if __name__ == "__main__":
    main()
