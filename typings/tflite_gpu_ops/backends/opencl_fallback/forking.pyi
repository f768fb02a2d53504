from opencl_fallback.forking import *
