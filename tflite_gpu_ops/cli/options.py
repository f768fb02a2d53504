"""From parsed options to the plain arguments of the tools."""

import argparse
from dataclasses import fields
from typing import Any

from ..limits import Limits
from ..runtime.model import Model
from ..tools.data.preprocessing import Preprocessing

_MODEL_OPTIONS = "device", "backend", "arithmetic", "precision", "opencl_device", "signature"


def open_model(options: argparse.Namespace, **changes: Any) -> Model:
    chosen = {name: getattr(options, name) for name in _MODEL_OPTIONS}
    return Model(limits=limits_of(options), **{"source": options.model} | chosen | changes)


def keywords_of(options: argparse.Namespace) -> dict[str, Any]:
    """For a tool that opens the model and reads its inputs itself."""
    names = *_MODEL_OPTIONS, *(field.name for field in fields(Preprocessing)), "batch_size"
    return {name: getattr(options, name) for name in names} | {"limits": limits_of(options)}


def limits_of(options: argparse.Namespace) -> Limits:
    return Limits(**dict(options.limit or ()))


def preprocessing_of(options: argparse.Namespace) -> Preprocessing:
    return Preprocessing(**{field.name: getattr(options, field.name) for field in fields(Preprocessing)})
