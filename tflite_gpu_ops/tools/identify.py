"""Ranks the profiles by their agreement with a device's dump."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..quantization.profiles import PROFILES
from ..runtime.model import Model, runner_of
from .compare import Inputs, compare, dump_with_inputs
from .differences import Differences


@dataclass(frozen=True)
class Fit:
    profile: str
    differences: Differences
    unpromised: list[str]  # the operators whose bits the profile does not promise

    @property
    def differing(self) -> int:
        return sum(layer.differing for layer in self.differences.layers)

    @property
    def values(self) -> int:
        return sum(layer.values for layer in self.differences.layers)


def ranked_profiles(
    load: Callable[[str], Model], path: Path, read_inputs: Callable[[Model], Sequence[Inputs]], tolerance: float
) -> list[Fit]:
    """Best first. Among equals, those that promise the whole file lead. `load` takes a profile's name."""
    first = load("reference")
    dump, inputs = dump_with_inputs(first, path, read_inputs(first))
    fits = []
    for profile in PROFILES:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", f".*{profile!r} runtime")  # a Fit names those operators
            model = first if profile == "reference" else load(profile)
            differences = compare(model, lambda *_: dump, [inputs], tolerance)
        fits.append(Fit(profile, differences, sorted(runner_of(model).unpromised)))
    return sorted(fits, key=lambda fit: (fit.differing, bool(fit.unpromised)))
