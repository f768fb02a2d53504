"""Float models with precision="float16", beside torch.compile of the same network in float16."""

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from measure import as_graph, copy_bandwidth, floors, print_machine, print_steps, seconds, warm_caches

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.model import runner_of
from tflite_gpu_ops.tools.models import as_tuple

BATCH = 256


def images_for(model: tgo.Model) -> torch.Tensor:
    """Smooth noise from 0 to 1."""
    _, height, width, channels = model.inputs[0].shape
    coarse = torch.rand(BATCH, channels, height // 8, width // 8, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(coarse.cuda(), (height, width), mode="bilinear").movedim(1, 3).contiguous()


@torch.no_grad()
def peer(path: Path, x: torch.Tensor) -> Callable[[], object]:
    """The file's layout is channels-last, so its permutations to NCHW move nothing. It gets its input as float16."""
    torch.backends.cudnn.benchmark = True
    network = tgo.to_torch(path).to("cuda", torch.half, memory_format=torch.channels_last).requires_grad_(False)
    return functools.partial(torch.compile(network, dynamic=False, fullgraph=True), x.half())


def warm(path: Path, is_peer: bool) -> None:
    model = tgo.load(path, precision="float16")
    peer(path, images_for(model))() if is_peer else model(images_for(model))


def error(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> str:
    """The mean and the largest of the worst output, as shares of its range."""
    pairs = zip(results, expected, strict=True)
    shares = [(got - want).abs() / (want.max() - want.min()) for got, want in pairs]
    return f"{max(map(torch.mean, shares)):.0e}, {max(map(torch.max, shares)):.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="float files that take one image")
    parser.add_argument("--steps", action="store_true", help="list each step beside its floor")
    options, bandwidth, table, ratios = parser.parse_args(), copy_bandwidth(), [], []
    warm_caches(warm, [(path, is_peer) for path in options.models for is_peer in (True, False)])
    for path in options.models:
        model, single = tgo.load(path, precision="float16"), tgo.load(path)
        x = images_for(model)
        compiled, expected = peer(path, x), as_tuple(single(x))
        errors = [error(as_tuple(result), expected) for result in (model(x), compiled())]
        calls = functools.partial(model, x), as_graph(compiled), functools.partial(single, x)
        times = [seconds(call, 10) for call in calls]
        times.append(sum(floors(runner_of(model).declared_program, BATCH, bandwidth)))
        ratios.append(times[1] / times[0])
        cells = *(f"{time * 1e6:,.0f}" for time in times), f"{ratios[-1]:.2f}", *errors
        table.append(f"| {path.stem} | {' | '.join(cells)} |")
        if options.steps:
            print(f"{path.stem}:")
            print_steps(model, BATCH, bandwidth)
    print_machine(bandwidth)
    print("| Model | Ours, µs | Peer | Ours in float32 | Floor | Speed-up | Our error: mean, largest | The peer's |")
    print("|---" + "|--:" * 7 + "|", *table, sep="\n")
    print(f"| geometric mean | | | | | **{statistics.geometric_mean(ratios):.2f}** | | |")


if __name__ == "__main__":
    main()
