"""Models inside .task and .litertlm bundles."""

import io
import struct
import zipfile

import flatbuffers
import numpy as np
import pytest
import torch
from tflite_writer import ModelWriter

import tflite_gpu_ops as tgo


def adding(number):
    writer = ModelWriter()
    x, term = writer.tensor((1,), "float32"), writer.constant(np.float32([number]))
    writer.connect([x], [writer.operator("ADD", [x, term], writer.tensor((1,), "float32"))])
    return writer.content()


def added_by(source):
    return tgo.load(source, backend="reference")(torch.zeros(1)).item()


def task(members, compression=zipfile.ZIP_STORED):
    """MediaPipe's tools put zeros in front."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in {"METADATA": b"\x08\x01", **members}.items():
            archive.writestr(name, content)
    return bytes(4) + file.getvalue()


def litertlm(members, version=1):
    """A tokenizer and then the models, each in a block of its own."""
    builder, block = flatbuffers.Builder(), 2**14

    def table(*fields):
        builder.StartObject(len(fields))
        for slot, (kind, value) in enumerate(fields):
            getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
        return "UOffsetTRelative", builder.EndObject()

    def text(value):
        return "UOffsetTRelative", builder.CreateString(value)

    def vector(tables):
        builder.StartVector(4, len(tables), 4)
        for _, offset in reversed(tables):
            builder.PrependUOffsetTRelative(offset)
        return "UOffsetTRelative", builder.EndVector()

    parts, sections = {"": b"words", **members}, []
    for number, (name, content) in enumerate(parts.items(), 1):
        items = vector([table(text("model_type"), ("Uint8", 9), table(text(name)))] if name else [])
        ends = ("Uint64", number * block), ("Uint64", number * block + len(content))
        sections.append(table(items, *ends, ("Uint8", 3 if name else 4)))
    builder.Finish(table(table(vector([])), table(vector(sections)))[1])
    header = struct.pack("<8s3I4xQ", b"LITERTLM", version, 7, 0, 32 + len(builder.Output())) + builder.Output()
    return b"".join(part.ljust(block, b"\0") for part in (header, *parts.values()))


each_kind = pytest.mark.parametrize("bundled", [task, litertlm])


@each_kind
@pytest.mark.parametrize("others", [{}, {"tf_lite_embedder": adding(2)}])
def test_the_only_model_or_the_decoder_loads(bundled, others, tmp_path):
    content = bundled(others | {"TF_LITE_PREFILL_DECODE" if others else "any.tflite": adding(1)})
    (tmp_path / "bundle").write_bytes(content)
    assert added_by(content) == added_by(tmp_path / "bundle") == 1


@each_kind
def test_a_path_goes_on_into_a_bundle_of_several(bundled, tmp_path):
    path = tmp_path / "bundle"
    path.write_bytes(bundled({"first": adding(1), "second": adding(2)}))
    assert (added_by(path / "first"), added_by(f"{path}/second")) == (1, 2)
    with pytest.raises(tgo.ModelError, match=r"several models.*'first', 'second'"):
        tgo.load(path)
    with pytest.raises(tgo.ModelError, match=r"no model 'third'.*'first', 'second'"):
        tgo.load(path / "third")


def test_a_task_inside_a_task(tmp_path, command):
    path = tmp_path / "gestures.task"
    path.write_bytes(task({"hands.task": task({"a.tflite": adding(3)}), "b.tflite": adding(4)}, zipfile.ZIP_DEFLATED))
    assert added_by(path / "hands.task" / "a.tflite") == 3
    assert "ADD" in command("inspect", path / "b.tflite").out


@each_kind
def test_a_bundle_that_is_cut_short_or_has_no_model(bundled):
    content = bundled({"model": adding(1)})
    for length in 12, 40, 200, len(content) // 2:
        with pytest.raises(tgo.ModelError, match="bundle that is damaged or cut short"):
            tgo.load(content[:length])
    with pytest.raises(tgo.ModelError, match="holds no model"):
        tgo.load(bundled({}))


def test_a_newer_format_is_refused():
    with pytest.raises(tgo.ModelError, match="format 2"):
        tgo.load(litertlm({"model": adding(1)}, version=2))


def test_compressed_files_count_against_the_limits():
    content = task({"model": adding(1) + bytes(2**20)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(tgo.ModelError, match="compressed files"):
        tgo.load(content, limits=tgo.Limits(total_bytes=2**16))
