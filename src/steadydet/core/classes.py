"""Object classes, with the user's own ids and names."""

import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

Id = int | str
MAX_CLASSES = 65_535  # The metric keeps a label in 16 bits.


class Category(NamedTuple):
    id: Id
    name: str | None  # Unknown for a bare torchvision state dict.

    def __str__(self) -> str:
        return str(self.id) if self.name is None else self.name


def id_order(ids: Collection[Id]) -> list[Id]:
    """Sort ids: numbers first, then strings."""
    return sorted(ids, key=lambda key: (type(key) is str, key))


def match_classes(classes: Sequence[Category], candidates: Sequence[Category]) -> list[int]:
    """For each of `classes`, the index of its match in `candidates`, or -1.

    Names decide, because ids differ between exports. Ids are used only to choose between classes
    with the same name, and for classes with no name.
    """
    by_name: dict[str | None, list[int]] = {}
    for index, category in enumerate(candidates):
        by_name.setdefault(_name_key(category), []).append(index)
    by_id = {category.id: index for index, category in enumerate(candidates)}
    matches = []
    for category in classes:
        same_name = by_name.get(_name_key(category), [])
        same_id = by_id.get(category.id, -1)
        if category.name is None or same_id in same_name:
            matches.append(same_id)
        else:
            matches.append(same_name[0] if same_name else -1)
    return matches


def _name_key(category: Category) -> str | None:
    # macOS stores an accent as a separate character, so names are normalised.
    return category.name and unicodedata.normalize("NFC", category.name.strip())
