"""Colour jitter as one matrix, applied in one pass."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)
_MID_GREY = 127.5


class Colour(NamedTuple):
    """Relative changes, so 0 leaves an image as it is. A hue of 1 is a full turn."""

    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0
    channels: tuple[int, ...] = ()  # The new order of the channels, if they are shuffled.

    def apply(self, image: Image.Image) -> Image.Image:
        if not any(self):
            return image
        cos, sin = (
            (1 + self.saturation) * turn(2 * math.pi * self.hue) for turn in (math.cos, math.sin)
        )
        chroma = _FROM_YIQ @ np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]) @ _TO_YIQ
        gain = chroma * (1 + self.brightness) * (1 + self.contrast)
        gain = gain[list(self.channels or range(3))]
        offset = np.full((3, 1), -self.contrast * _MID_GREY)
        return image.convert("RGB", tuple(np.hstack([gain, offset]).ravel().tolist()))
