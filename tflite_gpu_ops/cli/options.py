"""From parsed options to the plain arguments of the tools."""

import argparse
from dataclasses import fields
from typing import Any

from ..runtime.model import Model
from ..tools.data.preprocessing import Preprocessing

_MODEL_OPTIONS = "device", "backend", "arithmetic", "precision", "opencl_device"


def open_model(options: argparse.Namespace, **changes: Any) -> Model:
    return Model(options.model, **{name: getattr(options, name) for name in _MODEL_OPTIONS} | changes)


def preprocessing_of(options: argparse.Namespace) -> Preprocessing:
    return Preprocessing(**{field.name: getattr(options, field.name) for field in fields(Preprocessing)})
