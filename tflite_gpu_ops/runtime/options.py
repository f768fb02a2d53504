"""What `load` was told, in the form that is stored with a model."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from ..limits import Limits
from ..quantization.profiles import PROFILES
from ..selectors import GpuInfo, Hints

_PRECISIONS = "float32", "float16"


@dataclass(frozen=True)
class Options:
    backend: str
    arithmetic: str
    precision: str
    limits: Limits
    gpu_info: GpuInfo | None = None
    hints: Hints | None = None
    opencl_device: str | None = None  # its label
    signature: str | None = None
    outputs: tuple[str | int, ...] | None = None

    def __post_init__(self) -> None:
        for name, known in ("arithmetic", tuple(PROFILES)), ("precision", _PRECISIONS):
            if getattr(self, name) not in known:
                raise ValueError(f"{name} is {getattr(self, name)!r}; this version has {', '.join(map(repr, known))}")
        if not isinstance(self.limits, Limits):
            raise TypeError(f"limits must be a tflite_gpu_ops.Limits, got {type(self.limits).__name__}")

    def stored(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))  # which leaves plain values only

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> Self:
        kinds = {"limits": Limits, "gpu_info": GpuInfo, "hints": Hints}
        records = {name: kind(**stored[name]) for name, kind in kinds.items() if stored.get(name)}
        return cls(**{**stored, **records, "outputs": tuple(stored.get("outputs") or ()) or None})
