"""Draw detections over an image."""

import colorsys
import functools
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from steadydet.core.geometry.instances import Detections, to_xyxy
from steadydet.report.text import shortened

_GOLDEN_TURN = 0.618034  # Successive classes get hues far apart.
_MASK_OPACITY = 110
_CELLS_AT_ONCE = 1 << 20
_MOST_CAPTIONS, _LEGEND_ROWS, _LONGEST_NAME = 60, 20, 40
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def draw(
    picture: Image.Image,
    zoom: float,
    found: Detections,
    names: Sequence[str],
    *,
    scored: bool = True,
) -> None:
    """`picture` shows the detections' image at `zoom` times its size. Labels are not `scored`.

    Where captions would bury the objects, a legend takes their place.
    """
    canvas, side = ImageDraw.Draw(picture), max(picture.size)
    font = caption_font(max(side // 70, 10 if side < 256 else 12))
    if len(found) > _MOST_CAPTIONS:
        _legend(picture, found, names, font)
    boxes = (to_xyxy(found.xywh) * zoom).round().astype(int).tolist()
    for row, (x0, y0, x1, y1) in reversed(list(enumerate(boxes))):
        colour = class_colour(found.labels[row])
        if found.masks is not None and x1 > x0:
            step = max(_CELLS_AT_ONCE // (x1 - x0), 1)
            for top in range(y0, y1, step):
                bottom = min(top + step, y1)
                window = (x0 / zoom, top / zoom, x1 / zoom, bottom / zoom)
                cells = found.masks[row].sample(window, bottom - top, x1 - x0)
                opacity = np.ascontiguousarray(cells, np.uint8) * np.uint8(_MASK_OPACITY)
                picture.paste(colour, (x0, top), Image.fromarray(opacity))
        width = min(max(side // 600, 2), max(min(x1 - x0, y1 - y0) // 12, 1))
        canvas.rectangle((x0, y0, x1, y1), outline=colour, width=width)
    if len(found) <= _MOST_CAPTIONS:
        for row, (x0, y0, _, _) in reversed(list(enumerate(boxes))):
            label = found.labels[row]
            caption = shortened(names[label], _LONGEST_NAME) + f" {found.scores[row]:.2f}" * scored
            _tag(picture, caption, x0, y0, font, class_colour(label))


def _legend(picture: Image.Image, found: Detections, names: Sequence[str], font: Font) -> None:
    labels, counts = np.unique(found.labels, return_counts=True)
    for line, place in enumerate(np.argsort(-counts, kind="stable")[:_LEGEND_ROWS], 1):
        caption = f"{shortened(names[labels[place]], _LONGEST_NAME)}: {counts[place]:,}"
        _tag(picture, caption, 0, line * _line_height(font), font, class_colour(labels[place]))


def _tag(
    picture: Image.Image, text: str, left: int, bottom: int, font: Font, colour: tuple[int, ...]
) -> None:
    canvas, height = ImageDraw.Draw(picture), _line_height(font)
    width = int(canvas.textlength(text, font)) + 4
    left, top = max(min(left, picture.width - width), 0), max(bottom - height, 0)
    canvas.rectangle((left, top, left + width, top + height - 1), fill=colour)
    canvas.text((left + 2, top), text, "black", font)


def _line_height(font: Font) -> int:
    return int(font.getbbox("Ag")[3]) + 1


def class_colour(label: int) -> tuple[int, ...]:
    return tuple(round(255 * c) for c in colorsys.hsv_to_rgb(label * _GOLDEN_TURN, 0.7, 1))


@functools.lru_cache(8)
def caption_font(size: int) -> Font:
    """matplotlib brings one with accents, Greek and Cyrillic, which Pillow's own lacks."""
    spec = importlib.util.find_spec("matplotlib")
    path = Path((spec and spec.origin) or "").parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    try:
        return ImageFont.truetype(path, size)
    except OSError:
        return ImageFont.load_default(size)
