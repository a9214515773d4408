"""Draw detections over an image."""

import colorsys
import functools
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from steadydet.core.geometry.instances import Detections, to_xyxy
from steadydet.core.geometry.masks import Mask
from steadydet.report.text import shortened

_GOLDEN_TURN = 0.618034  # The golden ratio gives successive classes very different hues.
_MASK_OPACITY = 110
_CELLS_AT_ONCE = 1 << 20
_MOST_CAPTIONS, _LEGEND_ROWS, _LONGEST_NAME = 60, 20, 40
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def draw(
    picture: Image.Image,
    zoom: float,
    detections: Detections,
    names: Sequence[str],
    *,
    scored: bool = True,
    track_ids: Sequence[int | None] | None = None,
) -> None:
    """Draw on `picture`, which shows the detections' image at `zoom` times its size.

    Turn `scored` off for labels. Where captions would hide the objects, a legend replaces them.
    """
    canvas, side = ImageDraw.Draw(picture), max(picture.size)
    font = caption_font(max(side // 70, 10 if side < 256 else 12))
    if len(detections) > _MOST_CAPTIONS:
        _legend(picture, detections, names, font)
    boxes = (to_xyxy(detections.xywh) * zoom).round().astype(int).tolist()
    for row, (x0, y0, x1, y1) in reversed(list(enumerate(boxes))):
        colour = class_colour(detections.labels[row])
        if detections.masks is not None:
            tint_mask(picture, detections.masks[row], boxes[row], (zoom, zoom), colour)
        width = min(max(side // 600, 2), max(min(x1 - x0, y1 - y0) // 12, 1))
        canvas.rectangle((x0, y0, x1, y1), outline=colour, width=width)
    if len(detections) <= _MOST_CAPTIONS:
        for row, (x0, y0, _, _) in reversed(list(enumerate(boxes))):
            label, score = detections.labels[row], f" {detections.scores[row]:.2f}"
            caption = shortened(names[label], _LONGEST_NAME) + score * scored
            if track_ids and track_ids[row]:
                caption = f"#{track_ids[row]} {caption}"
            _caption(picture, caption, x0, y0, font, class_colour(label))


def tint_mask(
    picture: Image.Image,
    mask: Mask,
    box: Sequence[int],
    zoom: Sequence[float],
    colour: tuple[int, ...],
    opacity: int = _MASK_OPACITY,
) -> None:
    """`box` is in the picture's pixels. Working in strips keeps a huge mask's memory small."""
    (x0, y0, x1, y1), (zoom_x, zoom_y) = box, zoom
    if x1 <= x0:
        return
    strip_height = max(_CELLS_AT_ONCE // (x1 - x0), 1)
    for top in range(y0, y1, strip_height):
        bottom = min(top + strip_height, y1)
        window = (x0 / zoom_x, top / zoom_y, x1 / zoom_x, bottom / zoom_y)
        cells = np.ascontiguousarray(mask.sample(window, bottom - top, x1 - x0), np.uint8)
        picture.paste(colour, (x0, top), Image.fromarray(cells * np.uint8(opacity)))


def _legend(picture: Image.Image, detections: Detections, names: Sequence[str], font: Font) -> None:
    labels, counts = np.unique(detections.labels, return_counts=True)
    for line, place in enumerate(np.argsort(-counts, kind="stable")[:_LEGEND_ROWS], 1):
        caption = f"{shortened(names[labels[place]], _LONGEST_NAME)}: {counts[place]:,}"
        _caption(picture, caption, 0, line * _line_height(font), font, class_colour(labels[place]))


def _caption(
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
    """Use matplotlib's font, since Pillow's default lacks accents, Greek and Cyrillic."""
    spec = importlib.util.find_spec("matplotlib")
    path = Path((spec and spec.origin) or "").parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    try:
        return ImageFont.truetype(path, size)
    except OSError:
        return ImageFont.load_default(size)
