"""Draw detections over an image."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from steadydet.core.instances import Detections, to_xyxy

_GOLDEN_TURN = 0.618034  # Successive classes get hues far apart.
_MASK_OPACITY = 110


def draw(picture: Image.Image, zoom: float, found: Detections, names: Sequence[str]) -> None:
    """`picture` shows the detections' image at `zoom` times its size."""
    canvas, font = ImageDraw.Draw(picture), ImageFont.load_default(13)
    for row, box in reversed(list(enumerate(to_xyxy(found.xywh)))):
        label = found.labels[row]
        colour = tuple(round(255 * c) for c in colorsys.hsv_to_rgb(label * _GOLDEN_TURN, 0.7, 1))
        x0, y0, x1, y1 = (box * zoom).round().astype(int).tolist()
        if found.masks is not None and x1 > x0 and y1 > y0:
            cells = found.masks[row].sample(tuple(box), y1 - y0, x1 - x0)
            opacity = np.ascontiguousarray(cells, np.uint8) * np.uint8(_MASK_OPACITY)
            picture.paste(colour, (x0, y0), Image.fromarray(opacity))
        canvas.rectangle((x0, y0, x1, y1), outline=colour, width=2)
        caption, corner = f"{names[label]} {found.scores[row]:.2f}", (x0 + 2, max(y0 - 16, 0))
        left, top, right, bottom = canvas.textbbox(corner, caption, font)
        canvas.rectangle((left - 2, top - 2, right + 2, bottom + 2), fill=colour)
        canvas.text(corner, caption, "black", font)
