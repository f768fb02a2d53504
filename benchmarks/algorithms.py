"""The convolution algorithms through `tgo.nn.Conv2d`, so that weights are packed beforehand, as in a model."""

from functools import partial

import torch
from operator_cases import ALGORITHMS, Case, checked
from operators import microseconds
from records import Row, Run, gpu_name, make_parser

import tflite_gpu_ops as tgo


def row(case: Case, other: str) -> Row:
    x, *weights = case.inputs
    calls = {}
    for name in "generic", other, "auto":
        calls[name] = partial(tgo.nn.Conv2d(*weights, **case.ours.keywords, algorithm=name), x)
        with tgo.ops.recorded_kernels() as ran:
            checked(case, calls[name]())
    return {
        "shape": case.label,
        "dtype": str(x.dtype).removeprefix("torch."),
        "generic_us": microseconds(calls["generic"]),
        "other": other,
        "other_us": microseconds(calls[other]),
        "chosen": ran[0].partition("convolution_")[2] or "generic",
    }


@torch.no_grad()
def main() -> None:
    run = Run("algorithms", make_parser(__doc__).parse_args(), gpu_name())
    for algorithm, make in ALGORITHMS:
        for dtype in torch.float32, torch.float16:
            run.add(**row(make(dtype=dtype), algorithm))


if __name__ == "__main__":
    main()
