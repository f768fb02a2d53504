"""Prints the table in support.md from the importer's own."""

from tflite_gpu_ops.importer.file import DTYPES
from tflite_gpu_ops.importer.table import ANY, LOWERINGS, Types
from tflite_gpu_ops.quantization.profiles import PROFILES, REFERENCE, Profile

HEADING = "| Operator | Types, all under `reference` | Not promised under `xnnpack` | Not promised under `micro` |"


def is_promised(profile: Profile, name: str, types: Types) -> bool:
    return profile is not REFERENCE and (profile.takes(name, types) or is_promised(profile.fallback, name, types))


def listed(kinds: set[str], served: set[str]) -> str:
    if not kinds or kinds == served:
        return "all" if kinds else ""
    return " ".join(kind for kind in DTYPES if kind in kinds)


def row(name: str) -> str:
    signatures = LOWERINGS[name].types or {()}
    by_kind = [(types[name.startswith("SELECT")] if types else "any", types) for types in signatures]
    served = {kind for kind, _ in by_kind}
    cells = [
        name.removeprefix("custom operator ").strip("'"),
        "any" if served in ({"any"}, {*ANY}) else listed(served, {""}),
    ]
    for profile in PROFILES["xnnpack"], PROFILES["micro"]:
        cells.append(listed(served - {kind for kind, types in by_kind if is_promised(profile, name, types)}, served))
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(HEADING, "|---|---|---|---|", *map(row, sorted(LOWERINGS)), sep="\n")
