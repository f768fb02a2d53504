from opencl_fallback import *
