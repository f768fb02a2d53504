"""Gives a model TFLITE_METADATA, and appends its labels."""

import io
import zipfile

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as model_schema

from tflite_gpu_ops.importer.schema import metadata_generated as schema


def with_metadata(writer, mean=None, std=None, labels=(None,), stored=None, sample_rate=0):
    """The content of a model of one input. `labels` has a text or None for each output; `stored` replaces it all."""
    stored = stored or _packed(mean, std, labels, sample_rate)
    writer.model.metadata = [model_schema.MetadataT("TFLITE_METADATA", len(writer.model.buffers))]
    writer.model.buffers.append(model_schema.BufferT(data=np.frombuffer(stored, np.uint8)))
    content = io.BytesIO(writer.content())
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr("decoy.txt", "x\ny\nz")
        for position, text in enumerate(labels):
            if text:
                archive.writestr(f"{position}.txt", text)
    return content.getvalue()


def _packed(mean, std, labels, sample_rate):
    builder = flatbuffers.Builder()

    def table(kind, **fields):
        getattr(schema, f"{kind}Start")(builder)
        for name, value in fields.items():
            getattr(schema, f"{kind}Add{name}")(builder, value)
        return builder.EndObject()

    def vector(*tables):
        builder.StartVector(4, len(tables), 4)
        for offset in reversed(tables):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    units = []
    if mean:
        means, stds = (builder.CreateNumpyVector(np.float32(x)) for x in (mean, std))
        options = table("NormalizationOptions", Mean=means, Std=stds)
        units.append(table("ProcessUnit", OptionsType=schema.ProcessUnitOptions.NormalizationOptions, Options=options))
    kind, outputs = schema.AssociatedFileType.TENSOR_AXIS_LABELS, []
    for position, text in enumerate(labels):
        files = [table("AssociatedFile", Name=builder.CreateString(f"{position}.txt"), Type=kind)] if text else []
        outputs.append(table("TensorMetadata", AssociatedFiles=vector(*files)))
    content = {}
    if sample_rate:
        audio, kind = table("AudioProperties", SampleRate=sample_rate), schema.ContentProperties.AudioProperties
        content["Content"] = table("Content", ContentPropertiesType=kind, ContentProperties=audio)
    inputs = vector(table("TensorMetadata", ProcessUnits=vector(*units), **content))
    subgraph = table("SubGraphMetadata", InputTensorMetadata=inputs, OutputTensorMetadata=vector(*outputs))
    builder.Finish(table("ModelMetadata", SubgraphMetadata=vector(subgraph)), b"M001")
    return bytes(builder.Output())
