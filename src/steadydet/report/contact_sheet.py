"""A grid of images with their labels drawn, to see at a glance whether they were read right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from steadydet.core.geometry.instances import Objects, to_xyxy
from steadydet.report.pictures import Font, caption_font, class_colour
from steadydet.report.text import printable

TILE, TILES = 420, 12
_COLUMNS, _GAP, _LINE = 4, 8, 20
_MASK_OPACITY = 90
_NAMED_OBJECTS = 12  # With more, the names would hide the picture, and the legend serves.
_BOLD_OBJECTS = 60
_LEGEND_LINES = 8
_PAPER, _INK = (32, 32, 32), (235, 235, 235)


class Tile(NamedTuple):
    picture: Image.Image  # It fits a square of TILE.
    size: tuple[int, int]  # Of the frame that the objects are in.
    objects: Objects
    caption: str


def contact_sheet(tiles: Sequence[Tile], names: Sequence[str]) -> Image.Image:
    font, columns = caption_font(13), min(len(tiles), _COLUMNS)
    names = [_cut(name, TILE // 2, font) for name in names]
    width, step = columns * (TILE + _GAP) + _GAP, max(own.picture.height for own in tiles)
    step += _LINE + _GAP
    top = -(-len(tiles) // columns) * step + _GAP
    sheet = Image.new("RGB", (width, top + _LEGEND_LINES * _LINE + _GAP), _PAPER)
    canvas = ImageDraw.Draw(sheet)
    for number, tile in enumerate(tiles):
        x, y = _GAP + number % columns * (TILE + _GAP), _GAP + number // columns * step
        canvas.text((x, y), _cut(tile.caption, TILE, font), _INK, font)
        sheet.paste(_labelled(tile, names, font), (x, y + _LINE))
    x, y = _GAP, top
    for label in np.unique(np.concatenate([tile.objects.labels for tile in tiles])).tolist():
        length = _LINE + round(font.getlength(names[label]))
        if x + length > width:
            x, y = _GAP, y + _LINE
        canvas.rectangle((x, y + 2, x + 12, y + 14), class_colour(label))
        canvas.text((x + _LINE - 2, y), names[label], _INK, font)
        x += length + 2 * _GAP
    return sheet.crop((0, 0, width, min(y + _LINE + _GAP, sheet.height)))


def _labelled(tile: Tile, names: Sequence[str], font: Font) -> Image.Image:
    picture, objects = tile.picture, tile.objects
    canvas, zoom = ImageDraw.Draw(picture), np.tile(np.divide(picture.size, tile.size), 2)
    corners = np.sort(to_xyxy(objects.xywh).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    boxes = (corners.clip(0, tile.size * 2) * zoom).round().astype(int)
    for box, label, mask in zip(boxes, objects.labels, objects.masks, strict=True):
        x0, y0, x1, y1 = box.tolist()
        if mask is not None and x1 > x0 and y1 > y0:
            cells = mask.sample(tuple((box / zoom).tolist()), y1 - y0, x1 - x0)
            opacity = np.ascontiguousarray(cells, np.uint8) * np.uint8(_MASK_OPACITY)
            picture.paste(class_colour(label), (x0, y0), Image.fromarray(opacity))
    few = len(objects) <= _NAMED_OBJECTS
    for (x0, y0, x1, y1), label in zip(boxes.tolist(), objects.labels, strict=True):
        edges = (x0, y0, max(x1 - 1, x0), max(y1 - 1, y0))
        canvas.rectangle(
            edges, outline=class_colour(label), width=1 + (len(objects) <= _BOLD_OBJECTS)
        )
    for row, (x0, y0, _, _) in enumerate(boxes.tolist() if few else ()):
        caption = names[objects.labels[row]] + " (crowd)" * bool(objects.crowd[row])
        length = round(font.getlength(caption)) + 4
        x, y = max(min(x0, picture.width - length), 0), max(y0 - 16, 0)
        canvas.rectangle((x, y, x + length, y + 16), class_colour(objects.labels[row]))
        canvas.text((x + 2, y), caption, "black", font)
    return picture


def _cut(text: str, width: int, font: Font) -> str:
    whole = printable(text, keep="")
    shown = whole[: width // 3]
    while font.getlength(shown + "..." * (shown != whole)) > width:
        shown = shown[:-1]
    return shown + "..." * (shown != whole)
