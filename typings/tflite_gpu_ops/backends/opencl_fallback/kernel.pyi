from opencl_fallback.kernel import *
