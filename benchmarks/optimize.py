"""torchvision's networks through `tgo.optimize`, beside eager torch and torch.compile."""

import functools
import itertools

import torch
import torchvision
from measure import DEVICE, as_graph, seconds, warm_caches
from records import Run, gpu_name, make_parser

import tflite_gpu_ops as tgo

NETWORKS = "mobilenet_v2", "resnet18", "squeezenet1_1"


def microseconds(network: torch.nn.Module, x: torch.Tensor) -> float:
    call = functools.partial(network, x)
    call(), call()
    return seconds(as_graph(call), 20, rounds=5) * 1e6


def prepared(name: str, batch: int) -> tuple[torch.Tensor, list]:
    """An input, and the network as ours, eager and compiled."""
    form = {"device": DEVICE, "dtype": torch.half, "memory_format": torch.channels_last}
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
    parser = make_parser(__doc__, compiles=True)
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 64])
    options = parser.parse_args()
    run = Run("optimize", options, gpu_name())
    cases = list(itertools.product(options.networks, options.batch_size))
    warm_caches(warm, [(*case, side) for case in cases for side in ((0,) if options.quick else (0, 2))])
    for name, batch in cases:
        x, networks = prepared(name, batch)
        want = networks[1](x)
        torch.testing.assert_close(networks[0](x), want, rtol=0, atol=2e-2 * want.abs().max().item() + 1e-6)
        ours, eager = (microseconds(network, x) for network in networks[:2])
        compiled = None if options.quick else microseconds(networks[2], x)
        run.add(
            network=name,
            batch=batch,
            ours_us=ours,
            eager_us=eager,
            compiled_us=compiled,
            speedup_over_eager=eager / ours,
            speedup=compiled and compiled / ours,
        )


if __name__ == "__main__":
    main()
