from opencl_fallback.sharing import *
