"""The `run` command."""

import argparse
import sys
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ..errors import ModelError
from ..runtime.model import Model
from ..runtime.tensor_info import TensorInfo
from ..tools.classifier import Classifier, UnknownScoresError, find_classifier
from ..tools.files import check_destination
from ..tools.predict import RankedClass, Results, run_files, save_outputs, top_classes
from .options import open_model, preprocessing_of
from .printing import printable


def main(options: argparse.Namespace) -> None:
    check_destination(options.output, [".npz"], [options.model, *options.inputs, options.labels])
    model = open_model(options)
    classifier = _classifier(model, options)
    results: Iterable[Results] = run_files(model, options.inputs, preprocessing_of(options), options.batch_size)
    if options.output:  # first, so that a reader such as `head` cannot end the command before it is saved
        results = list(results)
        save_outputs(options.output, model.outputs, results)
        print(f"saved {printable(options.output)}", file=sys.stderr)
    for batch in results:
        if classifier and (options.labels or options.scores or classifier.fits(batch.outputs)):
            for name, best in zip(batch.names, top_classes(classifier, batch, options.top), strict=True):
                print(printable(f"{name}: {_listed(best)}"))
        elif not options.output:
            for name, *sample in zip(batch.names, *batch.outputs, strict=True):
                print(f"{printable(name)}:", *map(_described, model.outputs, sample), sep="\n  ")


def _classifier(model: Model, options: argparse.Namespace) -> Classifier | None:
    """Unless the user asks for classes, they are printed only where the model names them."""
    if options.labels or options.scores:
        return find_classifier(model, options.labels, options.class_offset, options.scores)
    try:
        classifier = find_classifier(model, offset=options.class_offset)
    except UnknownScoresError:
        return None
    except ModelError as error:
        warnings.warn(f"{error}, so its labels are left out", stacklevel=1)
        return None
    return classifier if classifier.classes.labels else None


def _listed(best: Sequence[RankedClass]) -> str:
    return "; ".join(f"{x.label} (class {x.number}, score {x.score:.3g})" for x in best) or "no class: a score is NaN"


def _described(info: TensorInfo, y: torch.Tensor) -> str:
    values = np.array2string(y.numpy().ravel(), threshold=16, edgeitems=5, precision=5, max_line_width=200)
    return f"{printable(info.name)} {y.numpy().dtype}{list(y.shape)} {values}"
