"""The kernels themselves, each a function `kernel`. Only these modules import Triton."""
