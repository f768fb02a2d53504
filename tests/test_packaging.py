"""The project runs from any checkout, and away from it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUN = "run examples/digits/model.tflite examples/digits/four.png --labels examples/digits/labels.txt"
ANSWER = "examples/digits/four.png: four ("
GIT = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns(".git", ".*_cache", "*venv", "__pycache__", "build", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=ignored)


def commit(folder):
    for command in "init -q", "add .", "commit -qm test":
        subprocess.run([*GIT, *command.split()], cwd=folder, check=True)


def write_crlf(folder):
    for path in folder.rglob("*.*"):
        if path.suffix in (".cl", ".cu", ".cuh", ".json", ".md", ".py", ".toml", ".txt"):
            path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not {".git", "__pycache__"} & {*path.parts})
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_example_alone(source, checkout, tmp_path):
    site = tmp_path / "site"
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, checkout], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        commit(checkout)
        requirement = f"git+{checkout.as_uri()}"
    subprocess.run([*pip, "install", *offline, "--no-compile", "--target", site, requirement], check=True)
    shutil.rmtree(checkout)

    assert {path.name for path in site.iterdir() if not path.suffix} == {"bin", "tflite_gpu_ops"}
    wanted = contents(ROOT / "tflite_gpu_ops")
    for name in "backends/opencl_fallback", "backends/triton_kernels", "examples":
        wanted |= {name / path: content for path, content in contents(ROOT / Path(name).name).items()}
    assert contents(site / "tflite_gpu_ops") == wanted

    (site / "triton_kernels").mkdir()
    (site / "triton_kernels" / "__init__.py").write_text("raise ImportError('this is another project')")
    environment = os.environ | {"PYTHONPATH": str(site)}
    for words in "examples", RUN:
        command = [site / "bin" / "tflite-gpu-ops", *words.split()]
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert printed.startswith(ANSWER)


def test_git_with_the_settings_of_windows_gives_the_same_files(checkout, tmp_path):
    commit(checkout)
    settings = "-c", "core.symlinks=false", "-c", "core.autocrlf=true"
    subprocess.run(["git", "clone", "-q", *settings, checkout, tmp_path / "clone"], check=True)
    subprocess.run(["git", "clean", "-qfdx"], cwd=checkout, check=True)
    assert not [path for path in checkout.rglob("*") if path.is_symlink()]
    assert contents(tmp_path / "clone") == contents(checkout)


@pytest.mark.opencl
def test_a_tree_with_crlf_runs_its_own_kernels(checkout):
    write_crlf(checkout)
    script = """
import sys, tflite_gpu_ops.cli
assert tflite_gpu_ops.cli.main(sys.argv[1:]) == 0
print(sys.modules["tflite_gpu_ops.backends.opencl_fallback"].__file__)
"""
    command = [sys.executable, "-c", script, *RUN.split(), "--backend", "opencl"]
    answer, source = subprocess.check_output(command, cwd=checkout, text=True).splitlines()
    assert answer.startswith(ANSWER)
    assert Path(source).parent.samefile(checkout / "opencl_fallback")


def test_the_examples_are_never_copied_over_a_folder(command):
    command("examples")
    Path("examples/README.md").write_text("mine")
    assert "exists already" in command("examples", status=2).err
    assert Path("examples/README.md").read_text() == "mine"
