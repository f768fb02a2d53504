"""The `diagnose` command."""

import argparse
import json
import math
import textwrap
from dataclasses import asdict
from typing import Any

from ..files import check_destination
from ..tools import charts
from ..tools.data.real_inputs import files_of
from ..tools.diagnose import Diagnosis, diagnose
from ..tools.drawing import shortened
from ..tools.twins import twin_path
from .options import keywords_of
from .printing import print_table, printable

_LONGEST_NAME = 40
_WIDTH = 100


def main(options: argparse.Namespace) -> None:
    check_destination(
        options.plot, charts.SUFFIXES, [options.model, twin_path(options.twin), *files_of([options.data])]
    )
    diagnosis = diagnose(options.model, options.data, options.twin, progress=True, **keywords_of(options))
    if options.plot:
        charts.plot_layer_errors(diagnosis.layers, printable(options.model.name), options.plot)
    if options.json:
        print(json.dumps(asdict(diagnosis, dict_factory=_for_json), indent=1))
    else:
        _print_diagnosis(diagnosis, options.top)


def _for_json(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no infinity, which is the SQNR of a layer with no error."""
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in pairs}


def _print_diagnosis(diagnosis: Diagnosis, top: int) -> None:
    rows = [
        (
            *(x.operator, x.kind, f"{x.effect:.2e}", f"{x.isolated_sqnr:.1f}", f"{x.cumulative_sqnr:.1f}"),
            *(f"{x.saturation:.2%}", shortened(x.name, _LONGEST_NAME)),
        )
        for x in diagnosis.ranked[:top]
    ]
    print_table([">#", "operator", ">effect", ">own dB", ">so far dB", ">clipped", "result"], rows)
    if len(diagnosis.layers) > top:
        print(f"and {len(diagnosis.layers) - top} layers of less effect; --top shows more")
    error = f"a mean squared error of {diagnosis.error:.2e}, and an SQNR of {diagnosis.sqnr:.1f} dB"
    print(f"\nOn {diagnosis.samples:,} sample(s), the outputs have {error}.")
    for each in diagnosis.findings:
        place = "Input" if each.operator is None else f"Operator {each.operator},"
        print(f"\n{place} {shortened(each.name, 2 * _LONGEST_NAME)!r}:")
        for text in each.cause, f"Remedy: {each.remedy}":
            print(textwrap.fill(printable(text), _WIDTH, initial_indent="  ", subsequent_indent="  "))
    for note in diagnosis.notes:
        print(f"\n{textwrap.fill(printable(note), _WIDTH)}")
