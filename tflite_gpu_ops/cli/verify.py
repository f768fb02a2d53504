"""The `verify` command."""

import argparse
import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

from ..files import check_destination
from ..quantization.processors import ARM64
from ..quantization.profiles import PROFILES
from ..runtime.host import host_profile
from ..runtime.model import Model
from ..tools import charts, compare
from ..tools.data.samples import batches
from ..tools.differences import Differences
from ..tools.identify import Fit, ranked_profiles
from ..tools.twins import names_twin, twin_path, twin_side
from .options import open_model, preprocessing_of
from .printing import print_table, printable

_BAR_WIDTH = 20
_KERNELS = {
    "AUTO": "XNNPACK",
    "BUILTIN_REF": "reference kernels",
    "BUILTIN_WITHOUT_DEFAULT_DELEGATES": "builtin kernels",
}


def main(options: argparse.Namespace) -> int:
    other = options.against or ("tflite-micro" if options.arithmetic == "micro" else "litert")
    dump = Path(other) if other.lower().endswith(".npz") else None
    check_destination(options.plot, charts.SUFFIXES, [options.model, twin_path(options.against), *options.inputs])
    if options.identify:
        return _identify(options, dump)
    arithmetic = options.arithmetic or ("micro" if other.lower() == "tflite-micro" else "reference")
    model = open_model(options, arithmetic=arithmetic)
    if dump:
        title = str(dump)
        differences = compare.compare_with_dump(model, dump, list(_named_inputs(model, options)), options.tolerance)
    else:
        title, side = _other_side(other.lower(), model, arithmetic, options)
        random = compare.random_batches(model, options.samples, options.batch_size)
        inputs = _named_inputs(model, options) if options.inputs else random
        differences = compare.compare(model, side, inputs, options.tolerance)
    title = printable(f"the {arithmetic} profile against {title}")
    if options.plot:
        charts.plot_differences(differences, title, options.plot)
    with contextlib.suppress(BrokenPipeError):  # the status is the verdict, even if the reader has seen enough
        _print_differences(differences, title)
    return int(differences.first is not None)


def _named_inputs(model: Model, options: argparse.Namespace) -> Iterator[compare.Inputs]:
    if options.inputs:
        yield from (x for _, x in batches(model, options.inputs, preprocessing_of(options), options.batch_size))


def _identify(options: argparse.Namespace, dump: Path | None) -> int:
    if not dump:
        raise ValueError("--identify needs --against DUMP.npz, which examples/dump.py makes on the device")
    if options.arithmetic:
        raise ValueError("--identify tries every profile, so it takes no --arithmetic")
    fits = ranked_profiles(
        lambda profile: open_model(options, arithmetic=profile),
        dump,
        lambda model: list(_named_inputs(model, options)),
        options.tolerance,
    )
    best = fits[0]
    if options.plot:
        charts.plot_differences(best.differences, printable(f"the {best.profile} profile against {dump}"), options.plot)
    with contextlib.suppress(BrokenPipeError):
        _print_fits(fits)
    return int(best.differing > 0)


def _print_fits(fits: list[Fit]) -> None:
    rows = []
    for fit in fits:
        first = fit.differences.first
        place = f"operator {first.position} ({first.operator})" if first else "none"
        rows.append((fit.profile, f"{fit.differing:,}", f"{fit.values:,}", place, " ".join(fit.unpromised)))
    print_table(["profile", ">differing", ">of values", "first difference", "not promised"], rows)
    exact = [fit.profile for fit in fits if not fit.differing]
    if not exact:
        print(f"No profile fits the dump. The nearest is {fits[0].profile}.")
    elif len(exact) == 1:
        print(f"The dump fits {exact[0]}.")
    else:
        print(f"The dump fits {', '.join(exact[:-1])} and {exact[-1]} alike: its tensors do not tell them apart.")


def _other_side(name: str, model: Model, arithmetic: str, options: argparse.Namespace) -> tuple[str, compare.Side]:
    if name in PROFILES:
        return f"the {name} profile", compare.model_side(open_model(options, arithmetic=name))
    if name == "litert":
        profile = PROFILES[arithmetic]
        if not options.against and profile.processor is ARM64 and host_profile(profile.resolver) != arithmetic:
            raise ValueError(
                f"LiteRT on this machine does not have the bits of {arithmetic}. Run examples/dump.py on the device "
                "and pass --against DUMP.npz, or pass --against litert to see how this machine differs"
            )
        return f"LiteRT's {_KERNELS[profile.resolver]}", compare.litert_side(model, profile.resolver)
    if name == "tflite-micro":
        return name, compare.micro_side(model)
    if names_twin(options.against):
        return options.against, twin_side(model, options.against)
    others = ", ".join(("litert", "tflite-micro", *PROFILES))
    raise ValueError(f"--against is {name!r}; it must be {others}, an .npz file or a float twin")


def _print_differences(differences: Differences, title: str) -> None:
    layers, first = differences.layers, differences.first
    worst = max(min(x.share, 1) for x in layers)
    if first is None:
        floats = f"; floats are within {worst:.2g} of their range" if any(x.is_float for x in layers) else ""
        print(f"{title}: all {len(layers)} tensors agree{floats}")
        return
    rows = []
    for x in layers:
        bar = "#" * math.ceil(_BAR_WIDTH * min(x.share, 1) / (worst or 1))
        rows.append(
            (x.position, x.operator, f"{x.differing / x.values:.3%}", f"{x.largest:.3g}", f"{x.share:.2g}", bar)
        )
    print_table([">#", "operator", ">differing", ">largest", ">of range", ""], rows)
    unit = "" if first.is_float else " step(s)"
    print(
        f"{title}: the first difference is in operator {first.position} ({printable(first.operator)}), tensor "
        f"{first.tensor!r}: {first.differing:,} of {first.values:,} values, by up to {first.largest:.3g}{unit}"
    )
    if any(x.largest for x in layers if x.position < first.position):
        print("Floats before it already differ within the tolerance, which may be the whole cause.")
