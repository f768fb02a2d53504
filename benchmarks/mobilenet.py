"""MobileNetV2 files through model(x), beside torch.compile of the float16 network and the bandwidth floor."""

import argparse
import functools
from pathlib import Path

import torch
import torchvision
from measure import as_graph, check, floors, random_batch, seconds
from torch.fx.experimental.optimization import fuse

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.program import Program

CALLS = {256: 20, 1: 300}  # for each batch size


@torch.no_grad()
def peer_seconds(batch: int) -> float:
    """What a PyTorch user would run instead: batch norm folded, float16, channels-last, compiled and replayed."""
    torch.backends.cudnn.benchmark = True
    network = fuse(torchvision.models.mobilenet_v2().eval()).cuda().half().to(memory_format=torch.channels_last)
    x = torch.randn(batch, 3, 224, 224, device="cuda").half().contiguous(memory_format=torch.channels_last)
    call = functools.partial(torch.compile(network, dynamic=False), x)
    call(), call()
    return seconds(as_graph(call), CALLS[batch])


def copy_bandwidth() -> float:
    block = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    return 2 * len(block) / seconds(functools.partial(torch.empty_like(block).copy_, block), 10)


def print_steps(program: Program, batch: int, bandwidth: float) -> None:
    """Each step is repeated alone, so one with small tensors finds them in the L2 cache."""
    arena = torch.randint(256, (program.arena_bytes(batch),), dtype=torch.uint8, device="cuda")
    rows = program.kernels(batch).items(), program.bind(arena, batch).steps, floors(program, batch, bandwidth)
    for (node, kernel), step, floor in zip(*rows, strict=True):
        time = seconds(as_graph(lambda step=step: [launch() for launch in step * 10]), 3, rounds=3) / 10
        shapes = " > ".join("x".join(map(str, value.shape[1:])) for value in (node.inputs[0], node.output))
        print(
            f"    {'+'.join(node.operators):20}{shapes:26}{kernel.backend + '.' + kernel.name:20}"
            f"{time * 1e6:7.1f} µs, floor {floor * 1e6:6.1f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="quantized MobileNetV2 files for 224x224 images")
    paths, bandwidth = parser.parse_args().models, copy_bandwidth()
    peers, table = {batch: peer_seconds(batch) for batch in CALLS}, []
    for path in paths:
        for backend in "auto", "triton":
            model = tgo.load(path, backend=backend)
            program = model._engine().program(model._loaded.declared_key())
            for batch, calls in CALLS.items():
                x = random_batch(model, batch)
                time, floor = seconds(functools.partial(model, x), calls), sum(floors(program, batch, bandwidth))
                check(path, x, model(x))
                table.append(
                    f"| {path.stem} | {backend} | {batch} | {time * 1e6:,.0f} | {peers[batch] * 1e6:,.0f} "
                    f"| {peers[batch] / time:.2f} | {floor * 1e6:,.0f} |"
                )
            print(f"{path.stem}, backend={backend}, batch {max(CALLS)}:")
            print_steps(program, max(CALLS), bandwidth)
    print(f"\n{torch.cuda.get_device_name()}, copying at {bandwidth / 1e12:.2f} TB/s; torch {torch.__version__}")
    print(
        "| Model | Back end | Batch | Ours, µs | Peer, µs | Speed-up | Floor, µs |", "|---" * 7 + "|", *table, sep="\n"
    )


if __name__ == "__main__":
    main()
