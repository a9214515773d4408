"""Choose the images of `check`'s contact sheet, and save it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL.PngImagePlugin import PngInfo

from steadydet.core.errors import InputError, explained, plural
from steadydet.core.files import make_folder, whole_path
from steadydet.core.geometry.resize import Resize
from steadydet.data.combining.joined_classes import join_classes
from steadydet.data.image_survey import Survey, shrunk
from steadydet.data.indexing.cache import cache_folder, cache_key
from steadydet.data.pixels.decode import UnreadableImageError, open_image
from steadydet.formats.writers.file_names import last_part
from steadydet.report.drawing.contact_sheet import TILE, TILES, Tile, contact_sheet

_MARK = "steadydet contact sheet"
_CODECS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def require_free(file: Path) -> None:
    """Refuse to overwrite any file except an earlier contact sheet."""
    if file.suffix.lower() not in _CODECS:
        raise InputError(f"--sheet {file}: the sheet is a picture. End its name with .png or .jpg.")
    if os.path.lexists(file):
        with suppress(UnreadableImageError), open_image(file) as image:
            if image.info.get("comment") in (_MARK, _MARK.encode()):
                return
        raise InputError(f"--sheet {file} exists, and is no contact sheet. Name another file.")


def save_sheet(surveys: Mapping[str, Survey], file: Path | None, cache: Path | None) -> Path | None:
    """Returns the sheet's file, or None if no image can be read."""
    classes, places = join_classes(survey.split.store.classes for survey in surveys.values())
    numbers, tiles = dict(zip(surveys, places, strict=True)), []
    for name, image in _chosen(surveys):
        split = surveys[name].split
        size, objects = split.size(image), split.store.objects(image, masks=True)
        caption = f"{name}, {plural(len(objects), 'object')}: "
        caption += last_part(split.store.image_name(image))
        picture = shrunk(split, image, *Resize((TILE, TILE)).fitted(*size))
        objects = replace(objects, labels=numbers[name][objects.labels])
        tiles.append(Tile(picture, size, objects, caption))
    if not tiles:
        return None
    if file is None:
        digest = cache_key(*(survey.split.store.digest for survey in surveys.values()))
        file = cache_folder(cache) / "sheets" / f"{digest[:12]}.png"
    make_folder(file.parent, "--sheet")
    with explained(file, "cannot write it", "Choose another with --sheet."):
        sheet = contact_sheet(tiles, list(map(str, classes)))
        (notes := PngInfo()).add_text("comment", _MARK)
        codec = _CODECS[file.suffix.lower()]
        with whole_path(file) as partial:
            sheet.save(partial, codec, quality=90, comment=_MARK, pnginfo=notes, compress_level=1)
    return file


def _chosen(surveys: Mapping[str, Survey]) -> Iterator[tuple[str, int]]:
    """From each split, the most crowded image and an even spread of the others."""
    usable = {name: survey for name, survey in surveys.items() if survey.readable.any()}
    tiles_left = TILES
    for number, (name, survey) in enumerate(usable.items()):
        rows = np.flatnonzero(survey.readable)
        crowded = int(survey.split.store.objects_per_image()[rows].argmax())
        others = np.delete(rows, crowded)
        count = min(-(-tiles_left // (len(usable) - number)), len(rows))
        spread = others[np.linspace(0, len(others) - 1, max(count - 1, 0)).astype(np.int64)]
        tiles_left -= count
        yield from ((name, image) for image in [int(rows[crowded]), *spread.tolist()][:count])
