"""torchvision's networks through `tgo.optimize`, beside eager torch and torch.compile."""

import argparse
import functools
import itertools

import torch
import torchvision
from measure import as_graph, seconds, warm_caches

import tflite_gpu_ops as tgo

NETWORKS = "mobilenet_v2", "resnet18", "squeezenet1_1"


def microseconds(network: torch.nn.Module, x: torch.Tensor) -> float:
    call = functools.partial(network, x)
    call(), call()
    return seconds(as_graph(call) if x.is_cuda else call, 20 if x.is_cuda else 1, rounds=5) * 1e6


def prepared(name: str, batch: int) -> tuple[torch.Tensor, list]:
    """An input, and the network as ours, eager and compiled."""
    device, dtype = ("cuda", torch.half) if torch.cuda.is_available() else ("cpu", torch.float)
    form = {"device": device, "dtype": dtype, "memory_format": torch.channels_last}
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()
    eager = torchvision.models.get_model(name).eval().to(**form)
    x = torch.randn(batch, 3, 224, 224).to(**form)
    return x, [tgo.optimize(eager), eager, torch.compile(eager, dynamic=False)]


@torch.no_grad()
def warm(name: str, batch: int, side: int) -> None:
    x, networks = prepared(name, batch)
    networks[side](x)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 64])
    options = parser.parse_args()
    cases = list(itertools.product(options.networks, options.batch_size))
    warm_caches(warm, [(*case, side) for case in cases for side in (0, 2)])
    print("| Network | Batch | Ours, µs | Eager | Compiled | vs eager | vs compiled |\n|---" + "|--:" * 6 + "|")
    for name, batch in cases:
        x, networks = prepared(name, batch)
        want = networks[1](x)
        torch.testing.assert_close(networks[0](x), want, rtol=0, atol=2e-2 * want.abs().max().item() + 1e-6)
        ours, plain, compiled = (microseconds(network, x) for network in networks)
        times = f"{ours:,.0f} | {plain:,.0f} | {compiled:,.0f}"
        print(f"| {name} | {batch} | {times} | {plain / ours:.2f} | {compiled / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
