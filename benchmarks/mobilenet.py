"""MobileNetV2 files through model(x), beside torch.compile of the float16 network and the bandwidth floor."""

import argparse
import functools
from pathlib import Path

import torch
import torchvision
from measure import as_graph, check, copy_bandwidth, floors, print_machine, print_steps, random_batch, seconds
from torch.fx.experimental.optimization import fuse

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.model import runner_of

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="quantized MobileNetV2 files for 224x224 images")
    paths, bandwidth = parser.parse_args().models, copy_bandwidth()
    peers, table = {batch: peer_seconds(batch) for batch in CALLS}, []
    for path in paths:
        for backend in "auto", "triton":
            model = tgo.load(path, backend=backend)
            program = runner_of(model).declared_program
            for batch, calls in CALLS.items():
                x = random_batch(model, batch)
                time, floor = seconds(functools.partial(model, x), calls), sum(floors(program, batch, bandwidth))
                check(path, x, model(x))
                table.append(
                    f"| {path.stem} | {backend} | {batch} | {time * 1e6:,.0f} | {peers[batch] * 1e6:,.0f} "
                    f"| {peers[batch] / time:.2f} | {floor * 1e6:,.0f} |"
                )
            print(f"{path.stem}, backend={backend}, batch {max(CALLS)}:")
            print_steps(model, max(CALLS), bandwidth)
    print_machine(bandwidth)
    print(
        "| Model | Back end | Batch | Ours, µs | Peer, µs | Speed-up | Floor, µs |", "|---" * 7 + "|", *table, sep="\n"
    )


if __name__ == "__main__":
    main()
