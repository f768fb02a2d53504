"""Compiles a deep integer convolution with three planes of weights, and prints its shared memory and its dots."""

import json
import re
import sys
from dataclasses import replace

from tflite_gpu_ops.backends import triton_kernels
from tflite_gpu_ops.backends.spec import Target
from tflite_gpu_ops.backends.triton_kernels.compiler import Specialization
from tflite_gpu_ops.runtime.model import runner_of

from . import networks
from .backends import load_on_cpu

if __name__ == "__main__":
    model = load_on_cpu(networks.one_convolution("uint8", (16, 16), (128, 1, 1, 2048)), {})
    (problem,) = (node.problem for node in runner_of(model).declared_program.graph.nodes if node.problem)
    weights = problem.operation.weights.copy()
    weights.flat[0] = 255  # 127 + 127 + 1
    problem, facts = replace(problem, operation=replace(problem.operation, stored=weights)), {}
    for architecture in sys.argv[1:]:
        target = Target("amd", architecture, 100)
        (launch,) = triton_kernels.select(target, problem, 4096).specs
        kernel = Specialization(problem, launch, target).compile()
        addends = re.findall(r"tt\.dot %\S+, %\S+, %([a-z]+)", kernel.asm["ttir"])
        facts[architecture] = {"shared": kernel.metadata.shared, "addends": addends}
    print(json.dumps(facts))
