"""A torch module, and the files that a converter would make of it: NHWC, with batch normalization folded."""

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from PIL import Image
from tflite_writer import ModelWriter
from torch import nn
from torch.nn import functional

from .litert import LiteRT

STEM, DEPTHWISE, LEFT, RIGHT, LAST = 0, 1, 2, 3, 8  # the positions of the operators with weights


class Source(nn.Module):
    """Its two branches have the same shapes, and run in another order than in the file."""

    def __init__(self, seed=0, width=8):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width))
            self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
            self.left = nn.Conv2d(width, width, 1)
            self.right = nn.Conv2d(width, width, 1)
            self.last = nn.Linear(width * 16, 5)
            for x in self.stem[1].weight, self.stem[1].running_var:
                nn.init.uniform_(x, 0.3, 2)
            nn.init.normal_(self.last.weight, 0, 0.2)
            nn.init.normal_(self.stem[1].bias, 0, 0.3)

    def forward(self, x):
        x = self.stem(x).relu_()
        inner = functional.relu6(self.depthwise(x))
        right = self.right(inner)
        x = self.left(inner) * right + x
        return self.last(functional.dropout(functional.max_pool2d(x, 2).flatten(1), training=self.training))


def pictures(count, seed=0):
    return torch.randn((count, 8, 8, 3), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def converted(source, is_quantized=True):
    """The file ends in a softmax, which the module lacks."""
    writer, width, ranges = ModelWriter(), source.left.in_channels, {}
    if is_quantized:
        oracle = LiteRT(converted(source, False), keeps_tensors=True)
        names = {each["index"]: each["name"] for each in oracle.interpreter.get_tensor_details()}
        for name, x in zip(names.values(), oracle.run([pictures(200)[:, None].numpy()], list(names)), strict=True):
            ranges[name] = min(x.min(), 0), max(x.max(), 0)
        ranges |= {"pooled": ranges["sum"], "flat": ranges["sum"], "scores": (0, 255 / 256)}

    def result(name, *shape):
        if not is_quantized:
            return writer.tensor((1, *shape), "float32", name=name)
        scale = (ranges[name][1] - ranges[name][0]) / 255
        return writer.tensor((1, *shape), "int8", scale, round(-128 - ranges[name][0] / scale), name=name)

    def weighted(x, weights, bias, axis=0):
        weights, bias = weights.numpy(), bias.numpy()
        if not is_quantized:
            return [x, writer.constant(np.moveaxis(weights, 0, axis)), writer.constant(bias)]
        scales = np.abs(weights).reshape(len(weights), -1).max(1) / 127
        codes, steps = (
            (weights.T / scales).T.round().astype(np.int8),
            scales * writer.subgraph.tensors[x].quantization.scale,
        )
        biases = writer.constant((bias / steps).round().astype(np.int32), steps)
        return [x, writer.constant(np.moveaxis(codes, 0, axis), scales, axis=axis), biases]

    def convolution(name, x, layer, activation="NONE"):
        options = {"padding": "SAME", "strideH": 1, "strideW": 1, "fusedActivationFunction": activation}
        if layer.groups == 1:
            inputs = weighted(x, layer.weight.movedim(1, -1), layer.bias)
            return writer.operator("CONV_2D", inputs, result(name, 8, 8, width), **options)
        inputs = weighted(x, layer.weight, layer.bias, 3)
        return writer.operator("DEPTHWISE_CONV_2D", inputs, result(name, 8, 8, width), depthMultiplier=1, **options)

    picture = result("picture", 8, 8, 3)
    stem = convolution("stem", picture, nn.utils.fuse_conv_bn_eval(*source.eval().stem), "RELU")
    inner = convolution("inner", stem, source.depthwise, "RELU6")
    branches = [convolution(name, inner, getattr(source, name)) for name in ("left", "right")]
    x = writer.operator("MUL", branches, result("product", 8, 8, width))
    x = writer.operator("ADD", [x, stem], result("sum", 8, 8, width))
    window = dict.fromkeys(("strideH", "strideW", "filterHeight", "filterWidth"), 2)
    x = writer.operator("MAX_POOL_2D", [x], result("pooled", 4, 4, width), padding="VALID", **window)
    x = writer.operator("RESHAPE", [x, writer.constant(np.int32([1, -1]))], result("flat", 16 * width))
    last = source.last.weight.unflatten(1, (width, 16)).mT.flatten(1)
    x = writer.operator("FULLY_CONNECTED", weighted(x, last, source.last.bias), result("logits", 5))
    writer.connect([picture], [writer.operator("SOFTMAX", [x], result("scores", 5), beta=1.0)])
    return writer.content()


def edited(content, change):
    """`change` takes the file's model object and its first subgraph."""
    writer = ModelWriter()
    writer.model = schema.ModelT.InitFromPackedBuf(content)
    change(writer.model, writer.model.subgraphs[0])
    return writer.content()


def spoiled(content, position, noise=60, operand=1):
    """With noise of so many steps on an operator's int8 weights, or on its int32 bias."""

    def change(model, subgraph):
        buffer = model.buffers[subgraph.tensors[subgraph.operators[position].inputs[operand]].buffer]
        codes = buffer.data.view(np.int8 if operand == 1 else np.int32)
        noisy = codes + np.random.default_rng(position).normal(0, noise, codes.shape).round()
        buffer.data = (
            noisy.clip(-np.iinfo(codes.dtype).max, np.iinfo(codes.dtype).max).astype(codes.dtype).view(np.uint8)
        )

    return edited(content, change)


def rescaled(content, position, factor):
    """With another range for an operator's result. The biases of the layers that read it follow."""

    def change(model, subgraph):
        result = subgraph.operators[position].outputs[0]
        biases = [op.inputs[2] for op in subgraph.operators if op.inputs[0] == result and len(op.inputs) == 3]
        for tensor in (subgraph.tensors[index] for index in (result, *biases)):
            tensor.quantization.scale = tensor.quantization.scale * factor
            if (buffer := model.buffers[tensor.buffer]).data is not None:
                buffer.data = (buffer.data.view(np.int32) / factor).round().astype(np.int32).view(np.uint8)

    return edited(content, change)


def in_litert(content, x, indices=None, oracle=None):
    """Real values of the outputs, or of those tensors, for a batch of real inputs."""
    oracle = oracle or LiteRT(content, keeps_tensors=True)
    details = {each["index"]: each["quantization"] for each in oracle.interpreter.get_tensor_details()}
    (scale, zero_point), dtype = oracle.inputs[0]["quantization"], oracle.inputs[0]["dtype"]
    raw = x[:, None].numpy()
    if scale:
        raw = (
            (np.round(raw / np.float32(scale)) + zero_point)
            .clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
            .astype(dtype)
        )
    pairs = zip(oracle.run([raw], indices), map(details.get, indices or oracle.output_indices), strict=True)
    return [(y[:, 0].astype(np.float32) - zero) * np.float32(step or 1) for y, (step, zero) in pairs]


def crops(data, count, seed):
    """Pieces of the photographs, as the person detector takes them."""
    rng, found = np.random.default_rng(seed), []
    photos = [Image.open(path).convert("RGB") for path in sorted(data.glob("models/inputs/*.png"))]
    for number in range(count):
        side = rng.integers(64, 224)
        left, top = rng.integers(0, 224 - side, 2)
        found.append(photos[number % len(photos)].resize((96, 96), box=(left, top, left + side, top + side)))
    return torch.from_numpy(np.stack(found)) / 255
