"""NVIDIA's driver API, through which both CUDA and Triton kernels are launched and replayed."""
