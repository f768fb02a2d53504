"""Operators on sound: tflite-micro's Signal library, and LiteRT's AudioSpectrogram and Mfcc."""

# ruff: noqa: F401
from . import fft, filter_bank, spectrogram, streams
