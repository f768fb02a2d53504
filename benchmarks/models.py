"""Any models through model(x), beside LiteRT on 16 cores and the bandwidth floor."""

import functools
import gc
import statistics
import warnings
from pathlib import Path

import torch
from measure import CORES, copy_bandwidth, floors, one_thread_seconds, print_steps, warm_caches
from records import Row, Run, gpu_name, make_parser

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.model import runner_of
from tflite_gpu_ops.runtime.timing import seconds
from tflite_gpu_ops.tools.models import as_tuple, random_input

BATCHES = 1, 256, 1024, 4096
_MOST_BYTES = 2**31  # of a batch's inputs and outputs
_BUDGET = 0.06  # seconds for each figure

warnings.filterwarnings("ignore", ".*reference arithmetic")


def batches_for(model: tgo.Model) -> list[int]:
    """Nothing is gained beyond a batch that runs in slices, or where samples run one by one on the CPU."""
    runner = runner_of(model)
    if runner.declared_entry.lowered.remaining:
        return [1, 16]
    whole = sum(runner.declared_program.slice_size(batch) == batch for batch in BATCHES)
    sample_bytes = sum(torch.Size(x.shape).numel() * x.dtype.itemsize for x in (*model.inputs, *model.outputs))
    return [batch for batch in BATCHES[: whole + 1] if batch == 1 or batch * sample_bytes <= _MOST_BYTES]


def inputs_for(model: tgo.Model, batch: int) -> list[torch.Tensor]:
    """Up to 16 different samples, repeated."""
    generator = torch.Generator().manual_seed(0)
    some = (random_input(info, 16, generator).to(model.device) for info in model.inputs)
    return [x[torch.arange(batch) % len(x)] for x in some]


def check(path: Path, model: tgo.Model, inputs: list[torch.Tensor]) -> None:
    """The last sample must equal that of the reference back end, which the tests hold to LiteRT."""
    model.reset_state()
    expected = tgo.load(path, backend="reference")(*(x[-1].cpu() for x in inputs))
    is_exact = not any(x.dtype.is_floating_point for x in model.inputs)
    for got, want in zip(as_tuple(model(*inputs)), as_tuple(expected), strict=True):
        if want.is_floating_point() and want.numel():
            torch.testing.assert_close(
                got[-1].cpu(), want, rtol=0, atol=(1e-4 if is_exact else 2e-2) * want.abs().max()
            )
        elif is_exact:
            torch.testing.assert_close(got[-1].cpu(), want, rtol=0, atol=0)


def warm(path: Path, batch: int) -> None:
    model = tgo.load(path)
    program = runner_of(model).declared_program
    if batch in batches_for(model):
        for kernel in program.kernels(program.slice_size(batch)).values():
            kernel.compile()


def measured(path: Path, batch: int) -> tuple[float, float]:
    """The seconds for a sample, and the peak of GPU memory with the inputs and results."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    model = tgo.load(path)
    call = functools.partial(model, *inputs_for(model, batch))
    return seconds(call, torch.cuda.synchronize, _BUDGET) / batch, torch.cuda.max_memory_allocated()


def row(path: Path, bandwidth: float, prints_steps: bool) -> Row:
    model = tgo.load(path)
    results = {batch: measured(path, batch) for batch in batches_for(model)}
    best = min(results, key=results.__getitem__)
    time, memory = results[best]
    one_thread = one_thread_seconds(path, [x[0].cpu().numpy() for x in inputs_for(model, 1)])
    check(path, model, inputs_for(model, best))
    floor = sum(floors(runner_of(model).declared_program, best, bandwidth)) / best
    if prints_steps:
        print_steps(model, best, bandwidth)
    return {
        "model": path.stem,
        "single_us": results[1][0] * 1e6,
        "best_batch": best,
        "sample_us": time * 1e6,
        "peak_mb": memory / 1e6,
        "litert_one_thread_us": one_thread * 1e6,
        "speedup": one_thread / CORES / time,
        "times_the_floor": time / floor,
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--steps", action="store_true", help="list each step beside its floor")
    options = parser.parse_args()
    bandwidth = copy_bandwidth()
    run = Run("models", options, gpu_name(), bandwidth)
    warm_caches(warm, [(path, batch) for path in options.models for batch in BATCHES])
    for path in options.models:
        run.add(**row(path, bandwidth, options.steps))
    ratios = [row["speedup"] for row in run.record.rows]
    run.summarize(files=len(ratios), geometric_mean=statistics.geometric_mean(ratios), least=min(ratios))


if __name__ == "__main__":
    main()
