"""The operators in an ordinary script, beside what they replace: eager calls at batch 1, and NCHW convolutions."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from measure import DEVICE, replayed_seconds, seconds_in_turns
from records import Run, gpu_name, make_parser
from torch.nn import functional

import tflite_gpu_ops as tgo

CHANNELS, SIDE, FEATURES, REPLAYED_BATCH = 64, 56, 1024, 32
# The side, the channels in and out, the kernel and the stride of ResNet's layers.
NCHW_LAYERS = [(224, 3, 64, 7, 2), (56, 64, 64, 3, 1), (56, 64, 128, 3, 2), (14, 256, 256, 3, 1), (7, 512, 512, 3, 1)]
Call = Callable[[], torch.Tensor]


def eager_cases(dtype: torch.dtype) -> Iterator[tuple[str, Call, Call]]:
    """Each has a name, our call and torch's."""
    scores = torch.randn(1, 1000, device=DEVICE)
    yield "softmax 1x1000", lambda: tgo.ops.softmax(scores, -1), lambda: torch.softmax(scores, -1)

    for name, layout in ("channels-last", torch.channels_last), ("NCHW", torch.contiguous_format):
        form = {"device": DEVICE, "dtype": dtype, "memory_format": layout}
        theirs = torch.nn.Sequential(torch.nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), torch.nn.ReLU()).to(**form)
        ours = tgo.nn.Conv2d.from_torch(theirs[0], activation="relu")
        image = torch.randn(1, CHANNELS, SIDE, SIDE).to(**form)
        yield f"Conv2d with ReLU, {name}", functools.partial(ours, image), functools.partial(theirs, image)

    first, second = (torch.nn.Linear(FEATURES, FEATURES).to(DEVICE, dtype) for _ in range(2))
    both = tgo.nn.FCFCAdd.from_torch(first, second)
    x0, x1 = (torch.randn(1, FEATURES).to(DEVICE, dtype) for _ in range(2))
    yield "FCFCAdd", lambda: both(x0, x1), lambda: first(x0) + second(x1)


def replayed_case(
    dtype: torch.dtype, side: int, channels: int, out_channels: int, kernel: int, stride: int
) -> tuple[str, Call, Call]:
    conv = torch.nn.Conv2d(channels, out_channels, kernel).to(DEVICE, dtype)
    x = torch.randn(REPLAYED_BATCH, channels, side, side).to(DEVICE, dtype)
    arguments = x, conv.weight, conv.bias, stride, kernel // 2
    shape = f"{REPLAYED_BATCH}x{side}², {channels}→{out_channels}, {kernel}x{kernel}"
    return (
        f"NCHW conv2d with ReLU, replayed: {shape}" + f", stride {stride}" * (stride > 1),
        lambda: tgo.ops.conv2d(*arguments, activation="relu"),
        lambda: functional.conv2d(*arguments).relu_(),
    )


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16", help="of the layers")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    torch.backends.cudnn.benchmark = True
    run = Run("eager", options, gpu_name())

    def compare(name: str, ours: Call, theirs: Call, timed: Callable[[list[Call]], list[float]]) -> None:
        want = theirs()
        for _ in range(2):  # a repeated call takes another path than the first
            torch.testing.assert_close(ours(), want, rtol=0, atol=2e-2 * want.abs().max().item())
        ours_us, eager_us = (time * 1e6 for time in timed([ours, theirs]))
        kind = str(want.dtype).removeprefix("torch.")
        run.add(case=name, dtype=kind, ours_us=ours_us, eager_us=eager_us, speedup=eager_us / ours_us)

    for case in eager_cases(dtype):
        compare(*case, functools.partial(seconds_in_turns, calls=200, rounds=31))
    for each, layer in itertools.product(dict.fromkeys((dtype, torch.float32)), NCHW_LAYERS):
        compare(*replayed_case(each, *layer), lambda calls: list(map(replayed_seconds, calls)))


if __name__ == "__main__":
    main()
