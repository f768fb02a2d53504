"""Kernels compile for GPUs that are not here."""

import functools
import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tflite_gpu_ops.backends import cuda
from tflite_gpu_ops.backends.spec import Target

from .support.problems import model_problems, operator_problems

ROOT = Path(__file__).parents[1]
HELPERS = "attention_tiles", "common", "epilogue", "functions", "matrix", "trial"
HELPERS += "int16_convolution", "linear", "tall_layer"  # generated kernels call these
FOR_MATRIX_CORES = r"(quantized_)?attention|convolution.summed|nchw|row_ranges|stem"


def kernels_in_the_sources():
    """The functions that their own file does not call."""
    for file in (ROOT / "triton_kernels" / "kernels").glob("*.py"):
        text = file.read_text(encoding="utf-8")
        for name in re.findall(r"^@triton.jit.*\ndef ([a-z]\w*)", text, re.M):
            if file.stem not in HELPERS and len(re.findall(rf"\b{name}\(", text)) == 1:
                yield f"{file.stem}.{name}".removesuffix(".kernel")


def without_the_interpreter(module, *arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", f"tests.support.{module}", *arguments]
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def test_no_packed_sum_reaches_hoppers_machine_code():
    assert without_the_interpreter("compile_packed_sums").split() == ["1", "0"]


def test_integer_products_suit_amds_cards():
    plain = "gfx1010" if metadata.version("triton").startswith("3.6") else "gfx906"  # each release has only one
    facts = json.loads(without_the_interpreter("compile_for_amd", plain, "gfx942", "gfx1100"))
    assert max(each["shared"] for each in facts.values()) <= 2**16
    assert facts[plain]["addends"] == ["cst"] * 3  # each dot starts from zero, so float32 would hold its sum
    assert len(facts["gfx942"]["addends"]) == 3


@pytest.mark.parametrize(
    ("vendor", "architecture"), [("nvidia", "75"), ("nvidia", "80"), ("nvidia", "90"), ("amd", "gfx942")]
)
def test_triton(vendor, architecture):
    compiled = without_the_interpreter("compile_kernels", vendor, architecture).split()
    every = {"generated", *kernels_in_the_sources()}
    left_out = {name for name in every if architecture == "75" and re.match(FOR_MATRIX_CORES, name)}
    assert set(compiled) == every - left_out


@pytest.mark.parametrize("architecture", ["75", "80", "90"])
def test_cuda(architecture):
    pytest.importorskip("cuda.bindings")
    select, compiled = functools.partial(cuda.select, Target("nvidia", architecture, 100)), set()
    samples = *model_problems(select), *operator_problems()
    for kernel in filter(None, (select(*sample) for sample in samples)):
        kernel.compile()
        assert kernel.functions[0].binary.cubin.startswith(b"\x7fELF")
        compiled.add(kernel.name)
    assert compiled == {
        "attention",
        "average_pool",
        "block",
        "convolution",
        "depthwise",
        "depthwise_lines",
        "excite",
        "interleave",
        "lookup",
        "max_pool",
        *["convolution_wgmma", "float_convolution"] * (architecture == "90"),
        *["half_block"] * (architecture != "75"),
    }
