"""What every data set reader yields, in any order. Ids link the records together."""

from typing import NamedTuple

from steadydet.core.classes import Id
from steadydet.core.masks import Box, Mask


class ClassRecord(NamedTuple):
    id: Id
    name: str
    parent: str | None


class ImageRecord(NamedTuple):
    id: Id
    name: str
    width: int  # 0 where the file does not say.
    height: int


class ObjectRecord(NamedTuple):
    position: int  # Among the file's objects, for messages.
    image_id: Id
    class_id: Id
    xywh: Box
    area: float
    crowd: bool
    mask: Mask | None
    difficult: bool = False


Record = ClassRecord | ImageRecord | ObjectRecord


def id_key(value: Id) -> Id:
    """Exporters write one id as 7 in one list and as "7" in another."""
    if isinstance(value, str) and len(value) < 40 and value.isascii() and value.isdigit():
        return int(value) if str(int(value)) == value else value
    return value
