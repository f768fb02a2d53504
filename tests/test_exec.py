"""`install` and `exec`. Each script has a process of its own, since nothing undoes an installation."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.cli.parser import make_parser
from tflite_gpu_ops.interpreter import forks

from .test_cli_run import MODEL
from .test_interpreter import CLASSIFIER, assert_alike, usual

ROOT = Path(__file__).parents[1]
EXEC = "-m", "tflite_gpu_ops", "exec"
SCORES = f"""
import numpy as np

def scores(interpreter):
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.random.default_rng(0).integers(-128, 128, (1, 8, 8, 1), np.int8))
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).tolist()

MODEL = {str(MODEL)!r}
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python among the given files, of which those under site-packages/ are as if installed."""

    def run(*words, files=None, status=0, **variables):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8")
        folders = tmp_path / "site-packages", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])
        environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
        command = [sys.executable, *words]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, input="typed", capture_output=True, text=True, timeout=300
        )
        assert done.returncode == status, done.stderr
        return done.stdout, done.stderr

    return run


WITNESS = """
import atexit, sys, sitecustomize
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sys.stdin.read(), sitecustomize.OWNER)
print(sorted(vars(sys.modules["__main__"])), "torch" in sys.modules)
atexit.register(print, "at exit")
exec(sys.argv[-1])
"""


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["app/main.py", "--device", "x", "-h", "--", "--ver", "pass"], 0),
        (["app/main.py", "sys.exit(3)"], 3),
        (["--", "app/main.py", "1 / 0"], 1),
        (["-m", "app.main", "--b", "sys.exit('a message')"], 1),
        (["app/main.py", "import os; os.kill(os.getpid(), 15)"], -signal.SIGTERM),
        (["missing.py"], 2),
    ],
)
def test_a_script_runs_as_under_python(python, words, status):
    files = {"app/main.py": WITNESS, "site-packages/sitecustomize.py": "OWNER = 'the user'"}
    assert python(*EXEC, *words, files=files, status=status) == python(*words, status=status)


def test_options_before_the_script_are_ours(command, capsys):
    options = make_parser().parse_args(["exec", "--device=cpu", "--limit", "rank=9", "-m", "app", "--device", "x"])
    assert (options.device, options.limit, options.script) == ("cpu", [("rank", 9)], ["-m", "app", "--device", "x"])
    assert "arithmetic is 'other'" in command("exec", "--arithmetic", "other", "-c", "pass", status=2).err
    command("exec", "-c", "raise SystemExit(7)", status=7)
    for words, message in ("--device cpu", "name a script"), ("-I script.py", "unrecognized arguments: -I"):
        with pytest.raises(SystemExit, match="2"):
            command("exec", *words.split())
        assert message in capsys.readouterr().err


def test_a_wrong_option_is_refused_before_anything_changes():
    with pytest.raises(TypeError, match="threads"):
        tgo.install(threads=4)
    assert "tflite_gpu_ops" not in sys.modules["ai_edge_litert.interpreter"].Interpreter.__module__


AFTER_THE_IMPORT = """
import importlib, pickle
from unittest import mock
import ai_edge_litert.interpreter as litert
from ai_edge_litert.interpreter import Interpreter as Real
import tflite_gpu_ops as tgo

tgo.install(arithmetic="micro")
assert "arithmetic='micro'" in repr(litert.Interpreter(MODEL).model)
tgo.install(backend="reference")
assert "backend='reference', arithmetic='xnnpack'" in repr(litert.Interpreter(MODEL).model)
for resolver in litert.OpResolverType.AUTO, litert.OpResolverType.BUILTIN_REF:
    got, want = (kind(MODEL, experimental_op_resolver_type=resolver) for kind in (litert.Interpreter, Real))
    assert type(got) is tgo.Interpreter is not type(want)
    assert scores(got) == scores(want)
    assert type(want.get_signature_runner()).__module__ == "ai_edge_litert.interpreter"

from ai_edge_litert.compiled_model import *
from ai_edge_litert import schema_py_generated, tensor_buffer
model = CompiledModel.from_file(MODEL, options=Options(HardwareAccelerator.GPU))
assert type(model) is tgo.CompiledModel and "backend='reference'" in repr(model.model)
assert type(model.create_input_buffers(0)[0]) is tensor_buffer.TensorBuffer
assert Options.__module__ == "ai_edge_litert.options" and schema_py_generated.ModelT

with mock.patch("ai_edge_litert.interpreter.Interpreter", "patched"):
    assert litert.Interpreter == "patched"
assert litert.Interpreter is importlib.reload(litert).Interpreter is tgo.Interpreter
assert pickle.loads(pickle.dumps(litert)) is litert
"""


def test_an_installed_litert_keeps_all_else(python):
    python("-c", SCORES + AFTER_THE_IMPORT)


ALL_PATHS = """
import sys
from importlib.machinery import PathFinder

find = PathFinder.find_spec
absent = "ai_edge_litert", "tensorflow"
PathFinder.find_spec = lambda name, *others: None if name in absent else find(name, *others)

try:
    import prober
except ImportError as error:
    print(error)
import uses_lite

import ai_edge_litert.interpreter, tflite_runtime.interpreter as tflite
import tensorflow as tf, tensorflow.compat.v1 as v1
from ai_edge_litert.compiled_model import *
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
from tensorflow.lite.experimental import load_delegate
from tensorflow.lite.python import interpreter
import tflite_gpu_ops as tgo

for module in ai_edge_litert.interpreter, tflite, tf.lite, v1.lite, tf.compat.v2.lite, interpreter, uses_lite:
    assert module.Interpreter is tgo.Interpreter
assert (load_delegate, tf.lite.experimental.OpResolverType) == (tgo.load_delegate, tgo.OpResolverType)
assert interpreter.InterpreterWithCustomOps is tgo.InterpreterWithCustomOps and tf.__version__
with Environment.create(runtime_path="lib") as environment:
    assert type(CompiledModel.from_file(MODEL, HardwareAccelerator.CPU, environment)) is tgo.CompiledModel
for name in "tf.keras", "tf.lite.TFLiteConverter", "sys.modules['tflite_runtime'].metrics":
    try:
        eval(name)
    except AttributeError as error:
        print(str(error).partition(";")[0])
print(scores(tflite.Interpreter(MODEL)))

from tflite_gpu_ops.cli import main
main(["verify", MODEL])
"""


def test_every_path_works_with_no_package_or_a_broken_one(python):
    files = {
        "script.py": SCORES + ALL_PATHS,
        "site-packages/prober.py": "import tensorflow",
        "site-packages/uses_lite.py": "import tensorflow as tf\nInterpreter = tf.lite.Interpreter",
        "site-packages/tflite_runtime/__init__.py": "raise ImportError('no GLIBC')",
    }
    out, err = python(*EXEC, "script.py", files=files)
    assert out.splitlines() == [
        "No module named 'tensorflow'",
        "tensorflow.keras needs tensorflow itself, which is not installed",
        "tensorflow.lite.TFLiteConverter needs tensorflow itself, which is not installed",
        "tflite_runtime.metrics needs tflite_runtime itself, which fails to import (no GLIBC)",
        litert_scores(),
    ]
    assert "LiteRT is not installed" in err


def litert_scores():
    names = {}
    exec(SCORES + "from ai_edge_litert.interpreter import Interpreter\nresult = scores(Interpreter(MODEL))", names)
    return str(names["result"])


# Laid out as TensorFlow is: its public modules lie apart, and some put a wrapper in their own place.
TENSORFLOW = {
    "__init__.py": "from tensorflow._api.v2 import lite",
    "_api/v2/lite/__init__.py": """
import sys, types
from tensorflow.lite.python.calibrator import Interpreter, convert

class Wrapper(types.ModuleType):
    def __setattr__(self, name, value):
        raise TypeError(name)

wrapper = Wrapper(__name__)
vars(wrapper).update(globals())
sys.modules[__name__] = wrapper
""",
    "lite/__init__.py": "",
    "lite/python/interpreter.py": "class Interpreter: pass",
    "lite/python/calibrator.py": "from .interpreter import Interpreter\ndef convert(): return Interpreter()",
}
BESIDE_TENSORFLOW = """
import tensorflow as tf
from tensorflow.lite.python.interpreter import Interpreter
from tflite_gpu_ops.cli import main

print(tf.lite.Interpreter.__module__, Interpreter.__module__, type(tf.lite.convert()).__module__)
try:
    Interpreter(MODEL)
except ValueError as error:
    print("past the limit of 1" in str(error))
raise SystemExit(main(["verify", MODEL, "--samples", "1"]))
"""


def test_tensorflow_and_verify_keep_the_real_interpreter(python):
    files = {f"site-packages/tensorflow/{name}": text for name, text in TENSORFLOW.items()}
    out, _ = python(*EXEC, "--limit", "operators=1", "-c", SCORES + BESIDE_TENSORFLOW, files=files)
    modules, is_refused, *_, verdict = out.splitlines()
    assert modules.split() == ["tflite_gpu_ops.interpreter"] * 2 + ["tensorflow.lite.python.interpreter"]
    assert is_refused == "True"  # so verify did not run ours
    assert verdict.endswith("tensors agree")


WORKERS = """
import multiprocessing
import tflite_runtime.interpreter as tflite

def work(inherits):
    interpreter = shared if inherits else tflite.Interpreter(MODEL)
    interpreter.resize_tensor_input(0, [2000, 8, 8, 1])  # enough for torch to start its threads
    interpreter.allocate_tensors()
    interpreter.invoke()
    interpreter.resize_tensor_input(0, [1, 8, 8, 1])
    return scores(interpreter)

def version(_):
    import tflite_runtime
    return tflite_runtime.__version__

if __name__ == "__main__":
    shared = tflite.Interpreter(MODEL)
    print(work(True))
    for method, function, inherits in ("fork", work, True), ("fork", work, False), ("spawn", work, False):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply_async(function, [inherits]).get(100))
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        assert pool.apply_async(version, [None]).get(100)
"""


def test_workers_of_every_kind_run_models(python):
    out, _ = python(*EXEC, "script.py", files={"script.py": SCORES + WORKERS}, OMP_NUM_THREADS="2")
    assert out.splitlines() == [litert_scores()] * 4


@pytest.mark.gpu
def test_an_interpreter_leaves_the_gpu_that_a_fork_lost(monkeypatch):
    interpreter, pinned = (tgo.Interpreter(model_content=CLASSIFIER, device=device) for device in (None, "cuda"))
    want = usual(interpreter)[1:]
    assert interpreter.model.device.type == "cuda"
    monkeypatch.setattr(forks, "_has_lost_cuda", lambda: True)
    assert_alike(usual(interpreter)[1:], want)
    assert interpreter.model.device == tgo.Interpreter(model_content=CLASSIFIER).model.device == torch.device("cpu")
    with pytest.raises(RuntimeError, match="spawn"):
        usual(pinned)
