"""How the time to load a model, and to run it first, grows with its operators. It uses the CPU."""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from records import Run, make_parser

import tflite_gpu_ops as tgo

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from tflite_writer import ModelWriter


def chain(operators: int) -> bytes:
    """Blocks of a layer, an activation, a product and a sum with the block's input."""
    w = ModelWriter()
    first = x = w.tensor((1, 8), "float32")
    for _ in range(operators // 4):
        y = w.operator("FULLY_CONNECTED", [x, w.constant(np.eye(8, dtype="f")), -1], w.tensor([], "float32"))
        y = w.operator("MUL", [w.operator("TANH", [y], w.tensor([], "float32")), x], w.tensor([], "float32"))
        x = w.operator("ADD", [x, y], w.tensor([], "float32"))
    w.connect([first], [x])
    return w.content()


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--operators", type=int, nargs="+", default=[1000, 10_000])
    options = parser.parse_args()
    run = Run("loading", options, None)
    tgo.load(chain(4), "cpu")(torch.zeros(1, 8))
    for operators in options.operators:
        content = chain(operators)
        start = time.perf_counter()
        model = tgo.load(content, "cpu")
        loaded = time.perf_counter()
        model(torch.zeros(1, 8))
        run.add(operators=operators, load_seconds=loaded - start, first_call_seconds=time.perf_counter() - loaded)


if __name__ == "__main__":
    main()
