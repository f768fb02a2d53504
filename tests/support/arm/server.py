"""Runs under the emulator, where there is only NumPy and LiteRT. It runs each model that comes through its pipe."""

import io
import sys

import numpy as np


def send(pipe, arrays):
    message = io.BytesIO()
    for array in arrays:
        np.save(message, array)
    pipe.write(message.tell().to_bytes(8, "little") + message.getvalue())
    pipe.flush()


def receive(pipe):
    """None once the other side has ended."""
    size = int.from_bytes(pipe.read(8), "little")
    message, arrays = io.BytesIO(pipe.read(size)), []
    while message.tell() < size:
        arrays.append(np.load(message))
    return arrays or None


def run(content, resolver, threads, *inputs):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        model_content=content.tobytes(),
        num_threads=int(threads),
        experimental_op_resolver_type=OpResolverType[str(resolver)],
    )
    interpreter.allocate_tensors()
    sources, results, runs = interpreter.get_input_details(), interpreter.get_output_details(), []
    for sample in zip(*inputs, strict=True):
        for details, x in zip(sources, sample, strict=True):
            interpreter.set_tensor(details["index"], np.asarray(x))
        interpreter.invoke()
        runs.append([interpreter.get_tensor(details["index"]) for details in results])
    return [np.stack(tensors) for tensors in zip(*runs, strict=True)]


if __name__ == "__main__":
    while request := receive(sys.stdin.buffer):
        try:
            send(sys.stdout.buffer, ["", *run(*request)])
        except (RuntimeError, ValueError) as error:
            send(sys.stdout.buffer, [repr(error)])
