"""Models on OpenCL through model(x), transfers included, beside LiteRT on 16 cores and the bandwidth floor."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import pyopencl as cl
from measure import CORES, check, floors, litert, one_thread_seconds, random_batch, seconds
from records import Run, make_parser

import tflite_gpu_ops as tgo
from tflite_gpu_ops.backends.opencl_fallback.device import Device, open_device
from tflite_gpu_ops.backends.opencl_fallback.memory import allocate
from tflite_gpu_ops.runtime.model import runner_of
from tflite_gpu_ops.runtime.program import Program

CALLS = {1: 100, 64: 10}  # for each batch size
_COPY_BYTES = 2**28


def queued_seconds(device: Device, launches: Sequence[Callable[[], object]]) -> float:
    """Of one of 20 turns that are queued back to back."""
    return seconds(lambda: ([launch() for launch in [*launches] * 20], device.queue.finish()), 1, rounds=3) / 20


def copy_bandwidth(device: Device) -> float:
    size = min(_COPY_BYTES, device.capacity.buffer_bytes)
    copy = functools.partial(cl.enqueue_copy, device.queue, *(allocate(device, size).buffer for _ in range(2)))
    return 2 * size / queued_seconds(device, [copy])


def print_steps(device: Device, program: Program, batch: int, bandwidth: float) -> None:
    samples = program.slice_size(batch)
    plan = program.bind(program.new_arena(program.arena_bytes(samples)), samples)
    steps = plan.upload, *plan.steps, plan.download
    labels = [f"{'+'.join(node.operators)} to {list(node.output.shape)}" for node in program.kernels(samples)]
    least = 0, *floors(program, samples, bandwidth), 0
    for label, step, floor in zip(("upload", *labels, "download"), steps, least, strict=True):
        print(f"    {label:48}{queued_seconds(device, step) * 1e6:9.1f} µs, floor {floor * 1e6:7.1f}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files with one 8-bit input")
    parser.add_argument("--steps", action="store_true", help="also time each step alone")
    options, device = parser.parse_args(), open_device(None)
    bandwidth = copy_bandwidth(device)
    run = Run("opencl", options, device.name, bandwidth)
    for path in options.models:
        model = tgo.load(path, backend="opencl")
        program = runner_of(model).declared_program
        sample = random_batch(model, 1).numpy()
        one_thread = one_thread_seconds(path, [sample])
        interpreter = seconds(functools.partial(litert(path, CORES), sample), max(CALLS.values()))
        for batch, calls in CALLS.items():
            x = random_batch(model, batch)
            check(path, x, model(x))
            time = seconds(functools.partial(model, x), calls) / batch
            run.add(
                model=path.stem,
                batch=batch,
                ours_us=time * 1e6,
                litert_one_thread_us=one_thread * 1e6,
                speedup=one_thread / CORES / time,
                litert_interpreter_us=interpreter * 1e6,
                speedup_over_interpreter=interpreter / time,
                floor_us=sum(floors(program, 1, bandwidth)) * 1e6,
            )
        for batch in CALLS if options.steps else ():
            print(f"  batch {batch}:")
            print_steps(device, program, batch, bandwidth)


if __name__ == "__main__":
    main()
