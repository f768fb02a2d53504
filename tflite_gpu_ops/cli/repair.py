"""The `repair` command."""

import argparse

from ..tools.repair import repair
from .options import keywords_of
from .printing import printable


def main(options: argparse.Namespace) -> int:
    own = {name: getattr(options, name) for name in ("steps", "max_samples", "overwrite")}
    outcome = repair(options.model, options.data, options.twin, options.output, **own, **keywords_of(options))
    print(
        f"The mean squared error against the twin was {outcome.error_before:.3g} and is {outcome.error_after:.3g}, "
        f"on {outcome.held_back:,} of {outcome.samples:,} samples that were held back."
    )
    print(f"Saved {printable(options.output)}." if outcome.is_written else "That is no better, so nothing was written.")
    return int(not outcome.is_written)
