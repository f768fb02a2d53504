"""Python runs this as it starts, since `tflite-gpu-ops exec` puts this folder on PYTHONPATH."""

import importlib
import importlib.util
import json
import os
import sys

folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != folder]

# A program in another environment lacks our dependencies, so it is left alone.
if json.loads(os.environ.get("TFLITE_GPU_OPS_EXEC", "{}")).get("prefix") == sys.prefix:
    if "tflite_gpu_ops" not in sys.modules:  # by its file, since a checkout need not be on the path
        package = os.path.dirname(os.path.dirname(folder))
        spec = importlib.util.spec_from_file_location("tflite_gpu_ops", os.path.join(package, "__init__.py"))
        assert spec
        assert spec.loader
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("tflite_gpu_ops.dropin").install_from_environment()

# This file hides any other of its name. If there is none, Python takes the ImportError as it always does.
del sys.modules["sitecustomize"]
importlib.import_module("sitecustomize")
