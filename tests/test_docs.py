"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import glob
import inspect
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

import tflite_gpu_ops as tgo
from tflite_gpu_ops.importer.table import LOWERINGS

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (*sorted(ROOT.glob("docs/*.md")), ROOT / "README.md")}
# Installing is in test_packaging.py, and the benchmarks are in test_benchmarks.py.
NOT_RUN = "pip install", "python -m pytest", "python benchmarks/"
# litert-torch needs an older LiteRT than the other tests compare with, so its page has a run of its own in .ci/run.
RUN = [name for name in PAGES if name != "from-torch.md" or find_spec("litert_torch")]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.opencl] * (name == "opencl.md")) for name in RUN]
)
@mock.patch.dict(LOWERINGS)  # an example registers an operator
def test_examples(name, command, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.syspath_prepend(tmp_path)  # an example imports what it wrote
    names = {}
    printed = None
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", PAGES[name].read_text(encoding="utf-8"), re.S | re.M):
        assert language in ("python", "sh", "text")
        if language == "text":  # what the command before it prints
            assert printed == code
            continue
        if language == "python":
            exec(code, names)
            continue
        for line in (part.strip() for part in re.split(r"\n|&&", code) if part.strip()):
            program, *arguments = (path for word in shlex.split(line) for path in sorted(glob.glob(word)) or [word])
            if program == "torchrun":
                subprocess.run(
                    [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *arguments], check=True
                )
            elif not line.startswith(NOT_RUN):
                assert program == "tflite-gpu-ops"
                printed = command(*arguments).out


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text(encoding="utf-8")):
        path = PAGES[name].parent / (target or name)
        assert path.exists()
        titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_reference_has_every_name_with_its_arguments():
    text = PAGES["api.md"].read_text(encoding="utf-8")
    listed = dict(
        re.findall(r"`(\w+)(?:\((.*?)\))?`", "".join(line.split("|")[1] for line in text.splitlines() if "|" in line))
    )
    assert listed.keys() == {*tgo.__all__}
    for name, arguments in listed.items():
        assert not arguments or arguments.split(", ") == list(inspect.signature(getattr(tgo, name)).parameters)
