"""A GPU of each vendor, to steer the OpenCL back end on whatever device there is."""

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
