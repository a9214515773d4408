"""What every data set reader yields, in any order. Ids link the records together."""

from typing import NamedTuple

from steadydet.core.classes import Id
from steadydet.core.geometry.masks import Box, Mask

NUMBER_BITS = 32


class ClassRecord(NamedTuple):
    id: Id
    name: str
    parent: str | None
    link: Id | None = None  # The provisional id that objects use, if the real one is chosen last.


class ImageRecord(NamedTuple):
    id: Id
    name: str
    width: int  # 0 where the file does not say.
    height: int
    place: str = ""  # Where the labels list it, for messages.
    path: str = ""  # Its file, if that is known: absolute, or inside the store.


class ObjectRecord(NamedTuple):
    position: int  # For messages: see `position_of`.
    image_id: Id
    class_id: Id
    xywh: Box
    area: float
    crowd: bool
    mask: Mask | None
    difficult: bool = False


class LeftOut(NamedTuple):
    """An object that the file lists and the store cannot hold. It is only counted."""

    class_id: Id


Record = ClassRecord | ImageRecord | ObjectRecord | LeftOut


def position_of(image_row: int, number: int) -> int:
    """Packs an image's row with a line or object number. COCO files always use row 0."""
    return image_row << NUMBER_BITS | number


def place_of(position: int, wording: str, image_place: str) -> str:
    return wording.format(image=image_place, number=position & (1 << NUMBER_BITS) - 1)


def id_key(value: Id) -> Id:
    """Exporters write one id as 7 in one list and as "7" in another."""
    if isinstance(value, str) and len(value) < 40 and value.isascii() and value.isdigit():
        return int(value) if str(int(value)) == value else value
    return value
