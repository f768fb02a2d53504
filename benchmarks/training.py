"""`diagnose`, and a training step of `Trainable` beside that of the float network in eager torch."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from measure import DEVICE, check, seconds
from records import Row, Run, gpu_name, make_parser

import tflite_gpu_ops as tgo

_CHUNK = 32


def pictures(model: tgo.Model, count: int) -> Iterator[torch.Tensor]:
    """Batches of real values on the CPU. The noise is smooth, so that it reaches the last layers."""
    (info,), generator = model.inputs, torch.Generator().manual_seed(0)
    low, high = info.dequantize(torch.tensor([torch.iinfo(info.dtype).min, torch.iinfo(info.dtype).max]))
    for start in range(0, count, _CHUNK):
        coarse = torch.rand((min(_CHUNK, count - start), info.shape[3], 7, 7), generator=generator)
        yield torch.nn.functional.interpolate(low.lerp(high, coarse), info.shape[1:3], mode="bilinear").movedim(1, -1)


def diagnosis(model: tgo.Model, twin: torch.nn.Module, count: int) -> tuple[float, float]:
    """Its seconds, with the matching of the twin, and its peak in MB."""
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    tgo.diagnose(model, pictures(model, count), twin)
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() / 1e6


def training_step(net: torch.nn.Module, x: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.SGD(net.parameters(), 1e-6, momentum=0.9)
    classes = torch.zeros(len(x), dtype=torch.int64, device=DEVICE)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x), classes).backward()
        optimizer.step()

    return step


def rows(path: Path, batches: list[int], count: int) -> Iterator[Row]:
    model = tgo.load(path, DEVICE)
    twin = tgo.to_torch(path, outputs="logits").to(DEVICE)
    (elapsed, peak), (_, later_peak) = (diagnosis(model, twin, n) for n in (count, 4 * count))
    figures: Row = {"pictures": count, "diagnose_seconds": elapsed, "peak_mb": peak, "fourfold_peak_mb": later_peak}
    whole = tgo.Trainable(path, device=DEVICE)
    for batch in batches:
        x = torch.cat(list(pictures(model, batch))).to(DEVICE).contiguous()
        check(path, model.inputs[0].quantize(x), model.outputs[0].quantize(whole(x).detach()))
        ours = seconds(training_step(tgo.Trainable(path, device=DEVICE, outputs="logits"), x), 3, rounds=3)
        eager = seconds(training_step(twin, x), 3, rounds=3)
        yield {
            "model": path.stem,
            "batch": batch,
            "ours_ms": ours * 1e3,
            "eager_ms": eager * 1e3,
            "ratio": ours / eager,
        } | figures
        figures = dict.fromkeys(figures)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="8-bit classifiers of NHWC pictures")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[32, 128], help="of a training step")
    parser.add_argument("--pictures", type=int, default=256, help="to diagnose on")
    options = parser.parse_args()
    run = Run("training", options, gpu_name())
    for path in options.models:
        for row in rows(path, options.batch_size, options.pictures):
            run.add(**row)


if __name__ == "__main__":
    main()
