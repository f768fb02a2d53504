"""The operator cases that may run as plain torch, which `plain_torch.txt` lists. The list only shrinks.

After adding a kernel, `PYTHONPATH=.:examples python -m tests.support.plain_torch` strikes out its cases.
"""

import os
import warnings
from pathlib import Path

import tflite_gpu_ops as tgo

from .cases import CASES
from .generators import Generator
from .litert import with_shapes

BACKENDS = "triton", "opencl"
SHARES = "none", "some", "all"
_PATH = Path(__file__).with_suffix(".txt")
_HEADER = "# operator, dtype, case, and how many of its steps are plain torch on Triton and on OpenCL"
_ROWS = [line.split() for line in _PATH.read_text().splitlines()[1:]]
LISTED = {tuple(row[:3]): dict(zip(BACKENDS, row[3:], strict=True)) for row in _ROWS}


def listed_share(key, backend):
    """CUDA leaves to Triton what it has no kernel for."""
    return LISTED[key]["triton" if backend == "cuda" else backend] if key in LISTED else "none"


def share_of(model):
    are_plain = [step.backend == "reference" for step in model.steps() if step.kernel != "view"]
    if not any(are_plain):
        return "none"
    return "all" if all(are_plain) else "some"


def generated(key, seed):
    """A case's generator and its file."""
    g = Generator(seed, key[1])
    content = CASES[key](g, key[0])
    return g, content if g.runs_on else with_shapes(content)


def _shrink():
    lines = [_HEADER]
    for key in sorted(LISTED.keys() & CASES.keys()):
        _, content = generated(key, 0)
        found = {backend: share_of(tgo.load(content, backend=backend)) for backend in BACKENDS}
        shares = [min(found[backend], LISTED[key][backend], key=SHARES.index) for backend in BACKENDS]
        if set(shares) != {"none"}:
            lines.append(" ".join([*key, *shares]))
    _PATH.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.simplefilter("ignore")
    _shrink()
