"""A feed-forward file as separate operators, each in its exact integers and in floats, for training and diagnosis."""

from .exact import ExactLayer
from .floats import FloatLayer, FloatProduct, float_layer
from .products import Product
from .scales import Scale
from .splitting import Layer, check_feed_forward, split

__all__ = [
    "ExactLayer",
    "FloatLayer",
    "FloatProduct",
    "Layer",
    "Product",
    "Scale",
    "check_feed_forward",
    "float_layer",
    "split",
]
