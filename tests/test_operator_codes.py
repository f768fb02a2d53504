"""An operator is named by either field of its code, and is refused in a version that LiteRT does not know."""

import pytest
from ai_edge_litert import schema_py_generated as schema
from tflite_writer import ModelWriter

import tflite_gpu_ops as tgo
from tflite_gpu_ops.importer import read_model
from tflite_gpu_ops.importer.table import LOWERINGS
from tflite_gpu_ops.importer.versions import newest_version

from .support.cases import CASES
from .support.generators import Generator
from .support.litert import LiteRT, check_against_litert

BUILTINS = sorted(name for name in LOWERINGS if not name.startswith("custom"))


def generated(name):
    key = next(key for key in CASES if key[0] == name)
    g = Generator(0, key[1])
    CASES[key](g, name)
    return g


@pytest.mark.parametrize("unset", ["builtinCode", "deprecatedBuiltinCode"])
def test_every_operator_is_read_from_the_one_field_that_is_set(unset):
    writer = ModelWriter()
    names = [name for name in BUILTINS if unset != "builtinCode" or getattr(schema.BuiltinOperator, name) < 127]
    for name in names:
        writer.operator(name, [], [])
        setattr(writer.model.operatorCodes[-1], unset, 0)
    assert [operator.name for operator in read_model(writer.content(), tgo.Limits()).subgraphs[0].operators] == names


@pytest.mark.parametrize("name", ["MUL", "CONV_2D", "GELU", "TFLite_Detection_PostProcess"])
def test_a_file_that_sets_only_the_newer_field(name):
    g = generated(name)
    whole = tgo.load(g.content(), backend="reference").explain()
    for code in g.model.operatorCodes:
        code.deprecatedBuiltinCode = 0
    assert tgo.load(g.content(), backend="reference").explain() == whole
    if not name.startswith("TFLite"):  # LiteRT leaves a detector's unused places unwritten
        check_against_litert(g.content(), "reference")


def litert_knows(name, version):
    writer = ModelWriter()
    number, x = getattr(schema.BuiltinOperator, name), writer.tensor([1], "float32")
    writer.model.operatorCodes = [schema.OperatorCodeT(min(number, 127), None, version, number)]
    writer.connect([x], [x])
    try:
        LiteRT(writer.content())
    except ValueError:
        return False
    return True


def test_the_newest_versions_are_litert_s():
    for name in BUILTINS:
        assert litert_knows(name, newest_version(name)), name
        assert not litert_knows(name, newest_version(name) + 1), name


@pytest.mark.parametrize("name", ["ADD", "FULLY_CONNECTED", "RESHAPE", "TFLite_Detection_PostProcess"])
def test_a_newer_version_is_refused(name):
    g, newest = generated(name), newest_version(name)
    g.model.operatorCodes[-1].version = newest
    tgo.load(g.content())
    g.model.operatorCodes[-1].version = newest + 1
    with pytest.raises(tgo.ModelError, match=rf"{name}'? \(version {newest + 1}; LiteRT's newest is {newest}\)"):
        tgo.load(g.content())
