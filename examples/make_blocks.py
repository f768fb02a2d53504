"""Writes examples/blocks: a detector of coloured blocks, pictures of them, and their annotations.

The detector is not trained. Each cell of YOLO's three grids takes a box from the moments of the colour around it.
"""

import json
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw
from tflite_writer import ModelWriter

SIZE = 64
COLOURS = {"red": (220, 50, 40), "green": (40, 190, 60), "blue": (50, 70, 230)}
STRIDES = 8, 16, 32
MARGIN = 3  # colour this near a cell's window, but outside it, lowers the cell's score


class Network(ModelWriter):
    """`boxes` are centres and sizes as fractions of the input, [1, 84, 4]. `scores` are [1, 84, 3]."""

    def __init__(self) -> None:
        super().__init__()
        self.image = self.tensor([1, SIZE, SIZE, 3], "float32", name="image")
        moments = self._moments()
        inner, outer = self._sums(moments, 0), self._sums(moments, MARGIN)
        mass = self.apply("ADD", self.columns(inner, 0, 1), self.floats(0.01))
        centres = self.apply("DIV", self.columns(inner, 1, 2), mass)
        squares = self.apply("DIV", self.columns(inner, 3, 2), mass)
        variances = self.apply("RELU", self.apply("SUB", squares, self.apply("SQUARE", centres)))
        sizes = self.apply("SQRT", self.apply("MUL", variances, self.floats(12)))
        self.boxes = self.joined([centres, sizes], 2)
        outer_mass = self.apply("ADD", self.columns(outer, 0, 1), self.floats(10))
        self.scores = self.apply("SQUARE", self.apply("DIV", self.columns(inner, 5, 3), outer_mass))

    def shape(self, tensor: int) -> list[int]:
        return self.subgraph.tensors[tensor].shape

    def floats(self, values: ArrayLike) -> int:
        return self.constant(np.array(values, np.float32, ndmin=1))

    def integers(self, values: ArrayLike) -> int:
        return self.constant(np.array(values, np.int32))

    def apply(self, name: str, *inputs: int, shape: list[int] | None = None, **options: object) -> int:
        """Without a `shape`, the operator works on each element."""
        shape = shape or list(np.broadcast_shapes(*map(self.shape, inputs)))
        return self.operator(name, inputs, self.tensor(shape, "float32"), **options)

    def columns(self, x: int, first: int, count: int) -> int:
        shape = [*self.shape(x)[:2], count]
        return self.apply("SLICE", x, self.integers([0, 0, first]), self.integers(shape), shape=shape)

    def joined(self, parts: list[int], axis: int) -> int:
        shape = list(self.shape(parts[0]))
        shape[axis] = sum(self.shape(part)[axis] for part in parts)
        return self.apply("CONCATENATION", *parts, shape=shape, axis=axis)

    def transposed(self, x: int) -> int:
        _, rows, columns = self.shape(x)
        return self.apply("TRANSPOSE", x, self.integers([0, 2, 1]), shape=[1, columns, rows])

    def _mixed(self, x: int, weights: np.ndarray, bias: float, activation: str) -> int:
        constants = self.floats(weights[:, None, None]), self.floats([bias] * len(weights))
        options = {"padding": "VALID", "strideH": 1, "strideW": 1, "fusedActivationFunction": activation}
        return self.apply("CONV_2D", x, *constants, shape=[1, SIZE, SIZE, len(weights)], **options)

    def _moments(self) -> int:
        """For each pixel: how coloured it is, that times x, y, x² and y², and how much it has of each colour."""
        colours = self._mixed(self.image, 21 * np.eye(3) - 7, -1.5, "RELU6")
        masses = self._mixed(colours, np.concatenate([np.ones((5, 3)), np.eye(3)]) / 6, 0, "NONE")
        places = (np.arange(SIZE)[:, None] + 0.5) / SIZE
        along_x = self.floats((places ** [0, 1, 0, 2, 0, 0, 0, 0]).reshape(1, 1, SIZE, 8))
        along_y = self.floats((places ** [0, 0, 1, 0, 2, 0, 0, 0]).reshape(1, SIZE, 1, 8))
        return self.apply("MUL", self.apply("MUL", masses, along_x), along_y)

    def _sums(self, x: int, margin: int) -> int:
        """The sums over a window of two cells' width around each cell."""
        grids = []
        for stride in STRIDES:
            border, cells = stride // 2 + margin, SIZE // stride
            side, window = SIZE + 2 * border, stride + 2 * border
            pads = self.integers([[0, 0], [border, border], [border, border], [0, 0]])
            padded = self.apply("PAD", x, pads, shape=[1, side, side, 8])
            options = {"strideH": stride, "strideW": stride, "filterHeight": window, "filterWidth": window}
            means = self.apply("AVERAGE_POOL_2D", padded, shape=[1, cells, cells, 8], padding="VALID", **options)
            rows = self.apply("RESHAPE", means, self.integers([1, cells**2, 8]), shape=[1, cells**2, 8])
            grids.append(self.apply("MUL", rows, self.floats(window**2)))
        return self.joined(grids, 1)


def scene(generator: np.random.Generator, size: tuple[int, int]) -> tuple[Image.Image, list[tuple[int, list[int]]]]:
    """A picture, and each block's class and its left, top, width and height."""
    picture = Image.new("RGB", size, (235, 235, 235))
    blocks = []
    for column in range(3):
        number = int(generator.integers(len(COLOURS)))
        width, height = generator.integers(size[0] // 9, size[0] // 4, 2).tolist()
        left = column * size[0] // 3 + int(generator.integers(size[0] // 3 - width))
        top = int(generator.integers(size[1] - height))
        ImageDraw.Draw(picture).rectangle((left, top, left + width - 1, top + height - 1), [*COLOURS.values()][number])
        blocks.append((number, [left, top, width, height]))
    return picture, blocks


def main() -> None:
    folder = Path(__file__).parent / "blocks"
    (folder / "images").mkdir(parents=True, exist_ok=True)
    network = Network()
    network.connect([network.image], [network.transposed(network.joined([network.boxes, network.scores], 2))])
    (folder / "model.tflite").write_bytes(network.content())
    (folder / "labels.txt").write_text("\n".join(COLOURS) + "\n", encoding="utf-8")
    generator = np.random.default_rng(0)
    images, annotations = [], []
    for image_id in range(1, 7):
        picture, blocks = scene(generator, (320, 240))
        picture.quantize().save(folder / "images" / f"{image_id}.png")
        images.append({"id": image_id, "file_name": f"{image_id}.png", "width": 320, "height": 240})
        for number, box in blocks:
            entry = {"id": len(annotations) + 1, "image_id": image_id, "category_id": number + 1, "bbox": box}
            annotations.append(entry | {"area": box[2] * box[3], "iscrowd": 0})
    categories = [{"id": number, "name": name} for number, name in enumerate(COLOURS, 1)]
    content = {"images": images, "categories": categories, "annotations": annotations}
    (folder / "annotations.json").write_text(json.dumps(content) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
