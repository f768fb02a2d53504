"""Where packed weights live, and in what order. Channels travel in slices of four."""

from enum import StrEnum


class WeightStorage(StrEnum):
    BUFFER = "buffer"
    TEXTURE = "texture"
    GLOBAL = "global"
    CONSTANT = "constant"
    LOCAL = "local"  # a buffer that the work group stages in local memory
    SUBGROUP = "subgroup"  # a buffer whose values a sub-group broadcasts
    FOUR_TEXTURES = "four_textures"


class WeightLayout(StrEnum):
    OHWI = "OHWI"
    HWIO = "HWIO"
    GROUP_I4O4 = "OSpatialIOGroupI4O4"
    GROUP_O4I4 = "OSpatialIOGroupO4I4"
    TEXTURES_I4 = "2DX4I4"
    TEXTURES_O4 = "2DX4O4"


def slices(channels: int) -> int:
    return -(-channels // 4)
