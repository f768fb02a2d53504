from triton_kernels import *
