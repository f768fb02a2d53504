"""The project runs away from its checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DIGITS = ROOT / "examples" / "digits"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_example(source, tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "venv"))
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, checkout], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for command in "init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test":
            subprocess.run(["git", *command.split()], cwd=checkout, check=True)
        requirement = f"git+{checkout.as_uri()}"
    subprocess.run([*pip, "install", *offline, "--target", site, requirement], check=True)

    assert {path.name for path in site.iterdir() if not path.suffix} == {"bin", "tflite_gpu_ops"}
    wanted = [path for path in (ROOT / "tflite_gpu_ops").glob("*/**/*.*") if path.suffix != ".pyc"]
    assert [path for path in wanted if not (site / path.relative_to(ROOT)).exists()] == []
    command = [site / "bin" / "tflite-gpu-ops", "run", "model.tflite", "four.png", "--labels", "labels.txt"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
    assert subprocess.check_output(command, cwd=DIGITS, env=environment, text=True).startswith("four.png: four (")
