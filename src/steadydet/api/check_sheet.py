"""Choose the images of `check`'s contact sheet, and save it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL.PngImagePlugin import PngInfo

from steadydet.core.errors import InputError, plural
from steadydet.core.files import make_folder, whole_path
from steadydet.core.geometry.resize import Resize
from steadydet.data.image_survey import Survey, shrunk
from steadydet.data.indexing.cache import cache_folder
from steadydet.data.joined_classes import class_name, join_classes
from steadydet.data.pixels.decode import UnreadableImageError, open_image
from steadydet.formats.writers.file_names import last_part
from steadydet.report.contact_sheet import TILE, TILES, Tile, contact_sheet

_MARK = "steadydet contact sheet"
_CODECS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def require_free(file: Path) -> None:
    """An earlier sheet may be replaced, and nothing else."""
    if file.suffix.lower() not in _CODECS:
        raise InputError(f"--sheet {file}: the sheet is a picture. End its name with .png or .jpg.")
    if os.path.lexists(file):
        with suppress(UnreadableImageError), open_image(file) as image:
            if image.info.get("comment") in (_MARK, _MARK.encode()):
                return
        raise InputError(f"--sheet {file} exists, and is no contact sheet. Name another file.")


def save_sheet(surveys: Mapping[str, Survey], file: Path | None, cache: Path | None) -> Path | None:
    """None if no image can be read."""
    classes, places = join_classes(own.split.store.classes for own in surveys.values())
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
        stores = [own.split.store.digest for own in surveys.values()]
        digest = hashlib.sha256(repr(stores).encode()).hexdigest()
        file = cache_folder(cache) / "sheets" / f"{digest[:12]}.png"
    make_folder(file.parent, "--sheet")
    try:
        sheet = contact_sheet(tiles, list(map(class_name, classes)))
        (notes := PngInfo()).add_text("comment", _MARK)
        codec = _CODECS[file.suffix.lower()]
        with whole_path(file) as partial:
            sheet.save(partial, codec, quality=90, comment=_MARK, pnginfo=notes, compress_level=1)
    except OSError as error:
        raise InputError(
            f"{file}: cannot write it ({error.strerror}). Choose another with --sheet."
        ) from error
    return file


def _chosen(surveys: Mapping[str, Survey]) -> Iterator[tuple[str, int]]:
    """Of each split, the most crowded image and an even spread of the others."""
    usable = {name: own for name, own in surveys.items() if own.readable.any()}
    left = TILES
    for number, (name, survey) in enumerate(usable.items()):
        rows = np.flatnonzero(survey.readable)
        crowded = int(survey.split.store.objects_per_image()[rows].argmax())
        others = np.delete(rows, crowded)
        count = min(-(-left // (len(usable) - number)), len(rows))
        spread = others[np.linspace(0, len(others) - 1, max(count - 1, 0)).astype(np.int64)]
        left -= count
        yield from ((name, image) for image in [int(rows[crowded]), *spread.tolist()][:count])
