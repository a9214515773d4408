"""Object classes, with the user's own ids and names."""

import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

Id = int | str
MAX_CLASSES = 65_535  # The metric keeps a label in 16 bits.


class Category(NamedTuple):
    id: Id
    name: str | None  # Unknown for a bare torchvision state dict.


def id_order(ids: Collection[Id]) -> list[Id]:
    """Numbers first, then strings."""
    return sorted(ids, key=lambda key: (type(key) is str, key))


def match_classes(ours: Sequence[Category], theirs: Sequence[Category]) -> list[int]:
    """For each of `ours`, its index in `theirs`, or -1.

    Ids differ between exports, so names decide. Ids only separate classes of one name, and stand
    in where a name is unknown.
    """
    by_name: dict[str | None, list[int]] = {}
    for index, category in enumerate(theirs):
        by_name.setdefault(_name_key(category), []).append(index)
    by_id = {category.id: index for index, category in enumerate(theirs)}
    matches = []
    for category in ours:
        namesakes = by_name.get(_name_key(category), [])
        same_id = by_id.get(category.id, -1)
        if category.name is None or same_id in namesakes:
            matches.append(same_id)
        else:
            matches.append(namesakes[0] if namesakes else -1)
    return matches


def _name_key(category: Category) -> str | None:
    # macOS writes an accent as a character of its own.
    return category.name and unicodedata.normalize("NFC", category.name.strip())
