"""A GPU of each vendor, to steer the OpenCL back end on whatever device there is."""

from dataclasses import replace
from unittest import mock

from tflite_gpu_ops.backends import opencl_fallback
from tflite_gpu_ops.selectors import GpuInfo

GPUS = {
    "adreno": GpuInfo(name="Adreno 740"),
    "mali": GpuInfo(name="Mali-G78"),
    "powervr": GpuInfo(name="PowerVR Rogue GE8320"),
    "amd": GpuInfo(name="AMD Radeon 780M"),
    "intel": GpuInfo(name="Intel Iris Xe", subgroup_sizes=(8, 16, 32)),
    "nvidia": GpuInfo(name="NVIDIA Orin"),
    "apple": GpuInfo(name="Apple M2", compute_units=1),
    "unknown": GpuInfo(),
}


def one_gpu_for_each_choice():
    """Yields the GPUs in turn, but for any that would get an earlier one's kernels for all that the loop has run."""
    select, asked, done = opencl_fallback.select, [], []

    def recording(device, rules, problem, batch):
        asked.append((device, rules, problem, batch))
        return select(device, rules, problem, batch)

    def choices(gpu):
        return [_code(select(device, replace(rules, gpu=gpu), *rest)) for device, rules, *rest in asked]

    with mock.patch.object(opencl_fallback, "select", recording):
        for gpu in GPUS.values():
            if choices(gpu) not in map(choices, done):
                done.append(gpu)
                yield gpu


def _code(kernel):
    return kernel and [(launch.sources, launch.macros) for launch in kernel.specs]
