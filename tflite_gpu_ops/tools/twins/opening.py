"""Opens what the user names as the float twin."""

import contextlib
import importlib.util
import os
import sys
from pathlib import Path

import torch

from ...runtime.model import Model, Source, runner_of

TwinSource = Source | torch.nn.Module
_PICKLES = ".pt", ".pth", ".ckpt", ".pkl", ".safetensors"


def twin_path(source: TwinSource | None) -> Path | None:
    """The file that the twin is read from."""
    if not isinstance(source, str | os.PathLike):
        return None
    script, colon, _ = os.fspath(source).rpartition(".py:")
    return Path(f"{script}.py" if colon and not os.path.exists(source) else source)


def names_twin(text: str) -> bool:
    return Path(twin_path(text) or "").suffix.lower() in (".tflite", ".pt2", ".py", *_PICKLES)


def open_twin(source: TwinSource, model: Model) -> torch.nn.Module:
    """A path may also be an exported program, FILE.pt2, or FILE.py:NAME for a module or what makes one."""
    if isinstance(source, torch.nn.Module):
        return source
    path = twin_path(source)
    suffix = path.suffix.lower() if path else ""
    if path and suffix in (".pt2", ".py", *_PICKLES):
        path.stat()
        if suffix == ".pt2":
            return _exported(path)
        if suffix == ".py" and (name := str(source).rpartition(".py:")[2]).isidentifier():
            return _defined(path, name)
        raise ValueError(f"{path}: name a torch module as FILE.py:NAME, or save it with torch.export as FILE.pt2")
    options = runner_of(model).options
    twin = Model(source, "cpu", "reference", limits=options.limits)
    if options.signature in twin.signatures:
        return Model(source, "cpu", "reference", limits=options.limits, signature=options.signature)
    return twin


def _exported(path: Path) -> torch.nn.Module:
    try:
        return torch.export.load(path).module()
    except Exception as error:  # torch raises errors of many classes for a file that it cannot read
        raise ValueError(f"{path} is no program that this torch can open: {error}") from None


def _defined(path: Path, name: str) -> torch.nn.Module:
    """The file is imported, with its folder on the path as a script's is."""
    spec = importlib.util.spec_from_file_location("_float_twin", path)
    assert spec is not None
    assert spec.loader is not None
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(path.absolute().parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what it prints must not spoil --json
            spec.loader.exec_module(script)
            found = getattr(script, name, None)
            found = found() if callable(found) and not isinstance(found, torch.nn.Module) else found
    except Exception as error:
        raise ValueError(f"{path}:{name} raised {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    if not isinstance(found, torch.nn.Module):
        raise ValueError(f"{path} has no torch module named {name!r}, nor a function of that name that gives one")
    return found
