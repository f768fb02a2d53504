"""Reads a handwritten digit with LiteRT's Interpreter. It knows nothing of tflite-gpu-ops, whose `exec` runs it."""

import argparse
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

DIGITS = Path(__file__).with_name("digits")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", help="8x8 pixels, white on black")
pixels = np.asarray(Image.open(parser.parse_args().picture).convert("L"), np.int16)

interpreter = Interpreter(model_path=str(DIGITS / "model.tflite"))
interpreter.allocate_tensors()
(image,) = interpreter.get_input_details()
(scores,) = interpreter.get_output_details()
interpreter.set_tensor(image["index"], (pixels - 128).astype(np.int8).reshape(image["shape"]))
interpreter.invoke()

labels = (DIGITS / "labels.txt").read_text(encoding="utf-8").split()
print(labels[interpreter.get_tensor(scores["index"]).argmax()])
