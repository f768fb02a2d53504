"""A decoder with Llama 3.2 1B's sizes and random blockwise 4-bit weights, spelled as litert-torch spells one."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from records import ROOT

sys.path.append(str(ROOT / "examples"))

from tflite_writer import ModelWriter

_BLOCK = 32


@dataclass(frozen=True)
class Sizes:
    layers: int = 16
    width: int = 2048
    hidden: int = 8192
    heads: int = 32
    cached_heads: int = 8
    head: int = 64
    vocabulary: int = 128256
    cache: int = 1024


class _Decoder(ModelWriter):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self._sizes, self._rng = sizes, np.random.default_rng(0)
        self._inputs = {
            "tokens": self.tensor([1], "int32"),
            "input_pos": self.tensor([1], "int32"),
            "mask": self.tensor([1, 1, 1, sizes.cache], "float32"),
        }
        self._outputs: dict[str, int] = {}
        table = self._weights(sizes.vocabulary, sizes.width)
        x = self._apply("EMBEDDING_LOOKUP", self._inputs["tokens"], table, shape=[1, sizes.width])
        rates = 1e4 ** -np.tile(np.linspace(0, 1, sizes.head // 2, endpoint=False, dtype=np.float32), 2)
        angles = self._apply("MUL", self.constant(rates), self._apply("CAST", self._inputs["input_pos"]))
        self._cos, self._sin = self._apply("COS", angles), self._apply("SIN", angles)
        for layer in range(sizes.layers):
            x = self._apply("ADD", x, self._attention(self._normed(x), layer))
            x = self._apply("ADD", x, self._feed_forward(self._normed(x)))
        self._outputs["logits"] = self._apply(
            "FULLY_CONNECTED", self._normed(x), table, -1, shape=[1, sizes.vocabulary]
        )
        self.connect(list(self._inputs.values()), list(self._outputs.values()))
        self.signature("decode", self._inputs, self._outputs)

    def _attention(self, x: int, layer: int) -> int:
        groups, head, length = self._sizes.cached_heads, self._sizes.head, self._sizes.cache
        members = self._sizes.heads // groups
        query = self._rotated(self._reshaped(self._dense(x, groups * members * head), 1, groups, members, head))
        key = self._rotated(self._reshaped(self._dense(x, groups * head), 1, groups, 1, head))
        keys = self._cached(f"kv_cache_k_{layer}", key, 2)
        value = self._reshaped(self._dense(x, groups * head), 1, groups, head, 1)
        values = self._cached(f"kv_cache_v_{layer}", value, 3)
        query = self._apply("MUL", query, self.constant(np.array(head**-0.5, np.float32)))
        scores = self._apply("BATCH_MATMUL", query, keys, shape=[1, groups, members, length], adjY=True)
        shares = self._apply("SOFTMAX", self._apply("ADD", scores, self._inputs["mask"]), beta=1.0)
        mixed = self._apply("BATCH_MATMUL", shares, values, shape=self._shape(query), adjY=True)
        return self._dense(self._reshaped(mixed, 1, groups * members * head), self._sizes.width)

    def _cached(self, name: str, new: int, axis: int) -> int:
        shape, starts = self._shape(new), [self._integers(0)] * 4
        shape[axis] = self._sizes.cache
        starts[axis] = self._inputs["input_pos"]
        start = self.operator("CONCATENATION", starts, self.tensor([4], "int32"))
        self._inputs[name] = self.tensor(shape, "float32")
        self._outputs[name] = self._apply("DYNAMIC_UPDATE_SLICE", self._inputs[name], new, start)
        return self._outputs[name]

    def _rotated(self, x: int) -> int:
        half = [*self._shape(x)[:3], self._sizes.head // 2]
        low, high = (
            self._apply("SLICE", x, self._integers(0, 0, 0, start), self._integers(*half), shape=half)
            for start in (0, half[3])
        )
        turned = self._apply("CONCATENATION", self._apply("NEG", high), low, shape=self._shape(x), axis=3)
        return self._apply("ADD", self._apply("MUL", x, self._cos), self._apply("MUL", turned, self._sin))

    def _feed_forward(self, x: int) -> int:
        gate, up = self._dense(x, self._sizes.hidden), self._dense(x, self._sizes.hidden)
        silu = self._apply("MUL", gate, self._apply("LOGISTIC", gate))
        return self._dense(self._apply("MUL", silu, up), self._sizes.width)

    def _normed(self, x: int) -> int:
        mean = self._apply("MEAN", self._apply("MUL", x, x), self._integers(1), shape=[1, 1], keepDims=True)
        factor = self._apply("RSQRT", self._apply("ADD", mean, self.constant(np.array(1e-5, np.float32))))
        gain = self.constant(self._rng.uniform(0.9, 1.1, self._sizes.width).astype(np.float32))
        return self._apply("MUL", self._apply("MUL", x, factor), gain)

    def _dense(self, x: int, units: int) -> int:
        return self._apply("FULLY_CONNECTED", x, self._weights(units, self._shape(x)[1]), -1, shape=[1, units])

    def _weights(self, units: int, depth: int) -> int:
        """No code is -8, so that their mean is 0. The scales keep a result about as large as the input."""
        pairs = np.arange(256, dtype=np.uint8)
        pairs = pairs[(pairs % 16 != 8) & (pairs // 16 != 8)]
        index = self.constant(np.resize(self._rng.choice(pairs, 2**20 + 1), units * depth // 2))
        steps = self._rng.integers(128, 256, (units, depth // _BLOCK), np.uint8)
        scales = self.constant((steps * np.float32(2 ** np.round(np.log2(depth**-0.5 / 830)))).astype(np.float16))
        tensor = self.subgraph.tensors[index]
        tensor.type, tensor.shape = schema.TensorType.INT4, [units, depth]
        tensor.quantization = schema.QuantizationParametersT(
            detailsType=schema.QuantizationDetails.BlockwiseQuantization,
            details=schema.BlockwiseQuantizationT(scales, -1, _BLOCK),
        )
        return index

    def _apply(self, name: str, *inputs: int, shape: list[int] | None = None, **options: Any) -> int:
        """By default the result has the first input's shape."""
        return self.operator(name, inputs, self.tensor(shape or self._shape(inputs[0]), "float32"), **options)

    def _reshaped(self, x: int, *shape: int) -> int:
        return self._apply("RESHAPE", x, self._integers(*shape), shape=list(shape))

    def _integers(self, *numbers: int) -> int:
        return self.constant(np.array(numbers, np.int32))

    def _shape(self, x: int) -> list[int]:
        return list(self.subgraph.tensors[x].shape)


def write_decoder(path: Path, sizes: Sizes = Sizes()) -> Path:
    path.write_bytes(_Decoder(sizes).content())
    return path
