"""The files that commands write, and the names that they print."""

import os
import resource
import shutil
import stat
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import tflite_gpu_ops as tgo

from .support.generators import Generator
from .test_cli_eval import colour_model, folders
from .test_cli_run import LABELS, MODEL, SEVEN
from .test_cli_verify import saved

WRITERS = {
    ".npz": ("run", "model.tflite", "data/0/a.png", "--output"),
    ".csv": ("eval", "model.tflite", "data", "--workers", 0, "--output"),
    ".png": ("verify", "model.tflite", "data/0/a.png", "--against", "reference", "--plot"),
    ".pt2": ("convert", "model.tflite", "--output"),
    ".py": ("convert", "model.tflite", "--output"),
}


@pytest.fixture(params=WRITERS)
def writer(request, command):
    """A command that lacks only the path to write, and a path with its extension."""
    colour_model(dtype="float32"), folders("012")
    return WRITERS[request.param], Path("out").with_suffix(request.param)


def test_a_link_leads_to_its_target_which_stays_private(command, writer):
    arguments, path = writer
    target = Path("data", ".kept")
    target.write_text("old"), target.chmod(0o600), path.symlink_to(target)
    command(*arguments, path)
    assert (path.is_symlink(), stat.S_IMODE(target.stat().st_mode), target.stat().st_size > 100) == (True, 0o600, True)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_never_written_over(command, writer, link):
    arguments, path = writer
    for source in ["model.tflite"] + ["data/0/a.png"] * ("convert" not in arguments):
        before = Path(source).read_bytes()
        link(source, path)
        assert "is also an input" in command(*arguments, path, status=2).err
        command(*arguments, source, status=2)
        assert Path(source).read_bytes() == before
        path.unlink()


def test_another_format_s_extension_is_refused(command, writer):
    assert "not .tflite" in command(*writer[0], "out.tflite", status=2).err
    assert not Path("out.tflite").exists()


def test_a_write_that_fails_leaves_the_old_file(command, writer, monkeypatch):
    arguments, path = writer
    command(*arguments, path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        printed = command(*arguments, path, status=2).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {path}: File too large" in printed
    assert (path.read_bytes(), len(os.listdir())) == (before, 3 + (path.suffix == ".py"))


def test_a_pipe_is_written_to_and_not_replaced(command):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        command("run", MODEL, "--output", "pipe")
        assert (reader.read(2), Path("pipe").is_fifo()) == (b"PK", True)


def test_the_outputs_are_saved_though_nobody_reads_the_classes(command, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w", buffering=1) as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        command("run", MODEL, SEVEN, "--labels", LABELS, "--output", "y.npz")
    assert np.load("y.npz")["scores"].argmax() == 7


def test_members_stay_inside_the_archive(command):
    members = {
        "../../up": "_/_/up",
        "/root": "_/root",
        "C:..\\x": "C_.._x",
        "a\0\x1b": "a___3",
        "a__": "a__",
        "net/Softmax:0": "net/Softmax:0",
        "y:0": "y:0",
    }
    g = Generator(0, "float32")
    x = g.tensor((1,), "float32")
    outputs = (
        g.operator("ADD", [x, g.constant(np.float32([n]))], g.tensor((1,), "float32", name=name))
        for n, name in enumerate(members)
    )
    command("run", saved(g.done([x], *outputs)), "--output", "y.npz")
    assert [(name, y.item()) for name, y in np.load("y.npz").items()] == [
        (x, n) for n, x in enumerate(members.values())
    ]


def test_no_name_steers_the_terminal(command, capsys):
    name = "\x1b[2J\n"
    shutil.copy(SEVEN, f"{name}.png")
    Path("labels.txt").write_text(LABELS.read_text().replace("seven", "se\x1bven"))
    np.savez(f"{name}dump.npz", **{str(n): x for n, x in tgo.load(MODEL).trace(torch.zeros(1, 8, 8, 1).char()).items()})
    for arguments in (
        ("run", MODEL, f"{name}.png"),
        ("run", MODEL, f"{name}.png", "--labels", "labels.txt", "--output", f"{name}.npz"),
        ("verify", MODEL, "--against", f"{name}dump.npz"),
        ("inspect", MODEL, "--gpu", name),
        ("convert", colour_model(dtype="float32"), "--output", f"{name}.pt2"),
    ):
        printed = "".join(command(*arguments))
        assert ("\x1b" in printed, r"\x1b[2J\n" in printed) == (False, True)
    with pytest.raises(SystemExit):
        command("inspect", MODEL, name)
    assert r"unrecognized arguments: \x1b[2J\n" in capsys.readouterr().err


def test_a_converted_program_holds_no_path(command):
    command("convert", MODEL, "--output", "digits.pt2")
    with zipfile.ZipFile("digits.pt2") as archive:
        content = b"".join(name.encode() + archive.read(name) for name in archive.namelist())
    for folder in sys.prefix, Path(torch.__file__).parent, Path(tgo.__file__).parent, Path.cwd():
        assert os.fsencode(f"{folder}{os.sep}") not in content
