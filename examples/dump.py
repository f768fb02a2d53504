"""Saves every operator's result on this device, for `tflite-gpu-ops verify MODEL --against DUMP.npz --identify`.

It needs only NumPy and LiteRT.
"""

import argparse
import warnings

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a .tflite file")
parser.add_argument("output", help="the .npz file to write")
parser.add_argument("--samples", type=int, default=4, help="random inputs to run (default: 4)")
parser.add_argument("--threads", type=int, default=1, help="as your program sets them (default: 1)")
parser.add_argument("--no-delegate", action="store_true", help="run the builtin kernels, without XNNPACK")
options = parser.parse_args()
if options.samples < 1 or not options.output.endswith(".npz"):
    parser.error("it needs a sample or more, and an output whose name ends in .npz")
warnings.filterwarnings("ignore", ".*experimental_preserve_all_tensors")
generator = np.random.default_rng(0)


def random_input(shape: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return generator.standard_normal(shape).astype(dtype)
    is_quantized = dtype.kind in "iu" and dtype.itemsize <= 2  # the others may be indices
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_quantized else (0, 1)
    return generator.integers(low, high, shape, dtype, endpoint=True)


def run_once() -> dict[str, np.ndarray]:
    """A new interpreter starts from a fresh state."""
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if options.no_delegate else OpResolverType.AUTO
    interpreter = Interpreter(
        options.model,
        num_threads=options.threads,
        experimental_op_resolver_type=resolver,
        experimental_preserve_all_tensors=True,
        experimental_disable_delegate_node_fusion=True,  # or XNNPACK keeps the results between its operators
    )
    indices = [index for operator in interpreter._get_ops_details() for index in operator["outputs"]]
    interpreter.allocate_tensors()
    for details in interpreter.get_input_details():
        interpreter.set_tensor(details["index"], random_input(details["shape"], np.dtype(details["dtype"])))
        indices.append(details["index"])
    interpreter.invoke()
    readable = {x["index"] for x in interpreter.get_tensor_details() if x["dtype"] != np.object_ and x["shape"].all()}
    return {str(index): interpreter.get_tensor(index) for index in indices if index in readable}


runs = [run_once() for _ in range(options.samples)]
np.savez_compressed(options.output, **{name: np.stack([run[name] for run in runs]) for name in runs[0]})
