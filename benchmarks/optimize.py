"""torchvision's networks through `tgo.optimize`, beside eager torch and torch.compile."""

import argparse
import functools

import torch
import torchvision
from measure import as_graph, seconds

import tflite_gpu_ops as tgo

NETWORKS = "mobilenet_v2", "resnet18", "squeezenet1_1"


def microseconds(network: torch.nn.Module, x: torch.Tensor) -> float:
    call = functools.partial(network, x)
    call(), call()
    return seconds(as_graph(call) if x.is_cuda else call, 20 if x.is_cuda else 1, rounds=5) * 1e6


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 64])
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    form = {
        "device": device,
        "dtype": torch.half if device == "cuda" else torch.float,
        "memory_format": torch.channels_last,
    }
    torch.backends.cudnn.benchmark = True
    print("| Network | Batch | Ours, µs | Eager | Compiled | vs eager | vs compiled |\n|---" + "|--:" * 6 + "|")
    for name in options.networks:
        eager = torchvision.models.get_model(name).eval().to(**form)
        networks = tgo.optimize(eager), eager, torch.compile(eager, dynamic=False)
        for batch in options.batch_size:
            x = torch.randn(batch, 3, 224, 224).to(**form)
            torch.testing.assert_close(
                networks[0](x), want := eager(x), rtol=0, atol=2e-2 * want.abs().max().item() + 1e-6
            )
            ours, plain, compiled = (microseconds(network, x) for network in networks)
            times = f"{ours:,.0f} | {plain:,.0f} | {compiled:,.0f}"
            print(f"| {name} | {batch} | {times} | {plain / ours:.2f} | {compiled / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
