from opencl_fallback.device import *
