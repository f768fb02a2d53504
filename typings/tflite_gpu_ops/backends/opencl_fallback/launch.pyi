from opencl_fallback.launch import *
