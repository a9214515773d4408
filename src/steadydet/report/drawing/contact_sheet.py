"""A grid of images with their labels drawn, to see at a glance whether they were read right."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from steadydet.core.geometry.instances import Objects, to_xyxy
from steadydet.report.drawing.pictures import Font, caption_font, class_colour, tint_mask
from steadydet.report.text import one_line

TILE, TILES = 420, 12
_COLUMNS, _GAP, _LINE_HEIGHT = 4, 8, 20
_MASK_OPACITY = 90
_NAMED_OBJECTS = 12  # With more objects, captions would hide the picture.
_BOLD_OBJECTS = 60
_LEGEND_LINES = 8
_PAPER, _INK = (32, 32, 32), (235, 235, 235)


class Tile(NamedTuple):
    picture: Image.Image  # At most TILE pixels wide and high.
    size: tuple[int, int]  # The size of the image that the objects' coordinates refer to.
    objects: Objects
    caption: str


def contact_sheet(tiles: Sequence[Tile], names: Sequence[str]) -> Image.Image:
    font, columns = caption_font(13), min(len(tiles), _COLUMNS)
    names = [_cut_to_width(name, TILE // 2, font) for name in names]
    width = columns * (TILE + _GAP) + _GAP
    row_height = max(tile.picture.height for tile in tiles) + _LINE_HEIGHT + _GAP
    legend_top = -(-len(tiles) // columns) * row_height + _GAP
    sheet = Image.new("RGB", (width, legend_top + _LEGEND_LINES * _LINE_HEIGHT + _GAP), _PAPER)
    canvas = ImageDraw.Draw(sheet)
    for number, tile in enumerate(tiles):
        x, y = _GAP + number % columns * (TILE + _GAP), _GAP + number // columns * row_height
        canvas.text((x, y), _cut_to_width(tile.caption, TILE, font), _INK, font)
        sheet.paste(_labelled(tile, names, font), (x, y + _LINE_HEIGHT))
    x, y = _GAP, legend_top
    for label in np.unique(np.concatenate([tile.objects.labels for tile in tiles])).tolist():
        length = _LINE_HEIGHT + round(font.getlength(names[label]))
        if x + length > width:
            x, y = _GAP, y + _LINE_HEIGHT
        canvas.rectangle((x, y + 2, x + 12, y + 14), class_colour(label))
        canvas.text((x + _LINE_HEIGHT - 2, y), names[label], _INK, font)
        x += length + 2 * _GAP
    return sheet.crop((0, 0, width, min(y + _LINE_HEIGHT + _GAP, sheet.height)))


def _labelled(tile: Tile, names: Sequence[str], font: Font) -> Image.Image:
    picture, objects = tile.picture, tile.objects
    canvas, zoom = ImageDraw.Draw(picture), np.tile(np.divide(picture.size, tile.size), 2)
    corners = np.sort(to_xyxy(objects.xywh).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    boxes = (corners.clip(0, tile.size * 2) * zoom).round().astype(int)
    for box, label, mask in zip(boxes.tolist(), objects.labels, objects.masks, strict=True):
        if mask is not None:
            tint_mask(picture, mask, box, zoom[:2].tolist(), class_colour(label), _MASK_OPACITY)
    has_captions, line_width = len(objects) <= _NAMED_OBJECTS, 1 + (len(objects) <= _BOLD_OBJECTS)
    for (x0, y0, x1, y1), label in zip(boxes.tolist(), objects.labels, strict=True):
        edges = (x0, y0, max(x1 - 1, x0), max(y1 - 1, y0))
        canvas.rectangle(edges, outline=class_colour(label), width=line_width)
    for row, (x0, y0, _, _) in enumerate(boxes.tolist() if has_captions else ()):
        caption = names[objects.labels[row]] + " (crowd)" * bool(objects.crowd[row])
        length = round(font.getlength(caption)) + 4
        x, y = max(min(x0, picture.width - length), 0), max(y0 - 16, 0)
        canvas.rectangle((x, y, x + length, y + 16), class_colour(objects.labels[row]))
        canvas.text((x + 2, y), caption, "black", font)
    return picture


def _cut_to_width(text: str, width: int, font: Font) -> str:
    whole = one_line(text)
    shown = whole[: width // 3]
    while font.getlength(shown + "..." * (shown != whole)) > width:
        shown = shown[:-1]
    return shown + "..." * (shown != whole)
