"""Saves torch's own samples of the operators that ours replace, in the file that the argument names.

It is a program, since importing torch's test suite changes settings of the whole process.
"""

import sys

import torch
from torch.testing._internal.common_methods_invocations import op_db

NAMES = "softmax", "softmax.with_dtype", "cat", "bmm", "nn.functional.conv2d", "nn.functional.linear"


def _call(sample):
    return (sample.input, *sample.args), sample.kwargs


def main():
    torch.manual_seed(0)
    samples, errors = {}, {}
    for info in op_db:
        if info.full_name in NAMES:
            for dtype in torch.float32, torch.float16, torch.bfloat16:
                samples[info.full_name, dtype] = [_call(x) for x in info.reference_inputs("cpu", dtype)]
            if info.error_inputs_func:
                errors[info.full_name] = [_call(x.sample_input) for x in info.error_inputs("cpu")]
    torch.save((samples, errors), sys.argv[1])


if __name__ == "__main__":
    main()
