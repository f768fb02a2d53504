"""Trains a small network on scikit-learn's digits, quantizes it to int8 and writes it with a few test images."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from tflite_writer import ModelWriter
from torch import nn
from torch.nn import functional

import tflite_gpu_ops as tgo

NAMES = "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"
HELD_OUT = 360
SAME = {"padding": "SAME", "strideH": 1, "strideW": 1}
HALVED = {"padding": "VALID", "strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 2}


class Network(nn.Module):
    """A convolution, one residual block in MobileNet's style, pooling and a classifier."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, 16, 3, padding=1)
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.pointwise = nn.Conv2d(16, 16, 1)
        self.classifier = nn.Linear(4 * 4 * 16, len(NAMES))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        """Every tensor that gets a scale of its own."""
        stem = self.stem(x).relu()
        depthwise = functional.relu6(self.depthwise(stem))
        pointwise = self.pointwise(depthwise)
        block = (stem + pointwise).relu()
        logits = self.classifier(functional.max_pool2d(block, 2).permute(0, 2, 3, 1).flatten(1))
        return {"stem": stem, "depthwise": depthwise, "pointwise": pointwise, "block": block, "logits": logits}


def train(images: torch.Tensor, classes: torch.Tensor, epochs: int) -> Network:
    network = Network()
    optimizer = torch.optim.AdamW(network.parameters(), 0.01, weight_decay=0.05)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            functional.cross_entropy(network(images[batch])["logits"], classes[batch]).backward()
            optimizer.step()
    return network.requires_grad_(False)


def quantized(network: Network, images: torch.Tensor) -> bytes:
    """Activations span what `images` reach. Weights are symmetric, with a scale for each channel."""
    writer, seen = ModelWriter(), network(images)

    def activation(name: str, *shape: int) -> int:
        low, high = min(seen[name].min().item(), 0), seen[name].max().item()
        scale = (high - low) / 255
        return writer.tensor((1, *shape), "int8", scale, round(-128 - low / scale))

    def weighted(x: int, layer: nn.Conv2d | nn.Linear, order: tuple[int, ...]) -> list[int]:
        weights, axis = layer.weight.numpy(), order.index(0)
        scales = np.abs(weights).reshape(len(weights), -1).max(1) / 127
        bias_scales = scales * writer.subgraph.tensors[x].quantization.scale
        steps = (weights.T / scales).T.round().astype(np.int8).transpose(order)
        bias = (layer.bias.numpy() / bias_scales).round().astype(np.int32)
        return [x, writer.constant(steps, scales, axis=axis), writer.constant(bias, bias_scales)]

    def convolution(operator: str, x: int, name: str, order: tuple[int, ...], function: str, **more: int) -> int:
        inputs = weighted(x, getattr(network, name), order)
        result = activation(name, 8, 8, 16)
        return writer.operator(operator, inputs, result, fusedActivationFunction=function, **SAME, **more)

    image = writer.tensor((1, 8, 8, 1), "int8", 1 / 255, -128, name="image")
    stem = convolution("CONV_2D", image, "stem", (0, 2, 3, 1), "RELU")
    x = convolution("DEPTHWISE_CONV_2D", stem, "depthwise", (1, 2, 3, 0), "RELU6", depthMultiplier=1)
    x = convolution("CONV_2D", x, "pointwise", (0, 2, 3, 1), "NONE")
    x = writer.operator("ADD", [stem, x], activation("block", 8, 8, 16), fusedActivationFunction="RELU")
    x = writer.operator("MAX_POOL_2D", [x], activation("block", 4, 4, 16), **HALVED)
    x = writer.operator("RESHAPE", [x, writer.constant(np.array([1, -1], np.int32))], activation("block", 256))
    x = writer.operator("FULLY_CONNECTED", weighted(x, network.classifier, (0, 1)), activation("logits", 10))
    scores = writer.operator("SOFTMAX", [x], writer.tensor((1, 10), "int8", 1 / 256, -128, name="scores"), beta=1.0)
    writer.connect([image], [scores])
    writer.signature("serving_default", {"image": image}, {"scores": scores})
    return writer.content()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("digits"), help="a folder")
    parser.add_argument("--epochs", type=int, default=30)
    options = parser.parse_args()
    torch.manual_seed(0)
    digits = load_digits()
    pixels, classes = torch.tensor(digits.images * 255 / 16).round().byte(), torch.tensor(digits.target)
    images = pixels[:-HELD_OUT, None] / 255
    content = quantized(train(images, classes[:-HELD_OUT], options.epochs), images)

    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "model.tflite").write_bytes(content)
    (options.output / "labels.txt").write_text("\n".join(NAMES) + "\n")
    pixels, classes = pixels[-HELD_OUT:], classes[-HELD_OUT:]
    np.savez_compressed(options.output / "test.npz", image=pixels.numpy(), labels=classes.numpy())
    for digit in 2, 4, 7:
        Image.fromarray(pixels[classes == digit][0].numpy()).save(options.output / f"{NAMES[digit]}.png")
    model = tgo.load(content)
    predicted = model(model.inputs[0].quantize(pixels[..., None] / 255)).argmax(1)
    print(f"{(predicted == classes).sum()} of {HELD_OUT} held-out digits are right")


if __name__ == "__main__":
    main()
