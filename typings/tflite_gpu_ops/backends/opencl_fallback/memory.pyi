from opencl_fallback.memory import *
