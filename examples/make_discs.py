"""Writes discs/: noisy pictures of coloured discs, their masks, and a segmenter of them in float32 and in int8.

The segmenter is not trained. Its one convolution gives each pixel the class of the colour that is nearest to the
average around it.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from tflite_writer import ModelWriter

COLOURS = {"background": (70, 70, 70), "red": (200, 60, 50), "green": (60, 180, 80), "blue": (60, 90, 210)}
PALETTE = np.array(list(COLOURS.values()), np.uint8)
SIZE = 48


def segmenter(is_quantized: bool) -> bytes:
    colours = PALETTE / 255
    weights = np.broadcast_to(colours[:, None, None] / 9, (len(colours), 3, 3, 3))
    bias = -(colours**2).sum(1) / 2
    shapes = (1, SIZE, SIZE, 3), (1, SIZE, SIZE, len(colours))
    writer = ModelWriter()
    if is_quantized:
        scale = weights.max() / 127
        x = writer.tensor(shapes[0], "int8", 1 / 255, -128, name="picture")
        y = writer.tensor(shapes[1], "int8", 1 / 128, 0, name="scores")
        filters = writer.constant((weights / scale).round().astype(np.int8), scale)
        biases = writer.constant((bias * 255 / scale).round().astype(np.int32), scale / 255)
    else:
        x = writer.tensor(shapes[0], "float32", name="picture")
        y = writer.tensor(shapes[1], "float32", name="scores")
        filters = writer.constant(weights.astype(np.float32))
        biases = writer.constant(bias.astype(np.float32))
    writer.operator("CONV_2D", [x, filters, biases], y, padding="SAME", strideH=1, strideW=1)
    writer.connect([x], [y])
    return writer.content()


def main(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for name in "images", "masks":
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(4):
        mask = Image.new("P", (96, 72))
        mask.putpalette(PALETTE.tobytes())
        for colour in range(1, len(COLOURS)):
            x, y, radius = rng.integers((16, 16, 9), (80, 56, 20)).tolist()
            ImageDraw.Draw(mask).ellipse((x - radius, y - radius, x + radius, y + radius), colour)
        mask.save(folder / "masks" / f"{number}.png")
        pixels = PALETTE[np.asarray(mask)] + rng.normal(0, 20, (72, 96, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / "images" / f"{number}.jpg")
    (folder / "labels.txt").write_text("".join(f"{name}\n" for name in COLOURS))
    (folder / "float32.tflite").write_bytes(segmenter(is_quantized=False))
    (folder / "int8.tflite").write_bytes(segmenter(is_quantized=True))


if __name__ == "__main__":
    main(Path(__file__).with_name("discs"))
