"""One list of classes for splits or models that list different classes, or use other ids."""

from collections.abc import Iterable, Sequence

import numpy as np

from steadydet.core.classes import Category, match_classes
from steadydet.core.geometry.instances import Ints
from steadydet.formats.class_table import tidy
from steadydet.formats.records import id_key


def join_classes(lists: Iterable[Sequence[Category]]) -> tuple[list[Category], list[Ints]]:
    """The joined classes in order of appearance, and each list's indexes into them.

    A class keeps its first id, unless an earlier class already has that id.
    """
    joined: list[Category] = []
    places = []
    for classes in lists:
        matches = match_classes(classes, joined)
        taken_ids = {id_key(category.id) for category in joined}
        all_ids = taken_ids | {id_key(category.id) for category in classes}
        highest_id = max((key for key in all_ids if isinstance(key, int)), default=0)
        for row, category in enumerate(classes):
            if matches[row] < 0:
                matches[row] = len(joined)
                if id_key(category.id) in taken_ids:
                    category = category._replace(id=(highest_id := highest_id + 1))
                joined.append(category)
        places.append(np.array(matches, np.int64))
    return joined, places


def grown_classes(earlier: Sequence[Category], classes: Sequence[Category]) -> list[Category]:
    """`classes`, with the ids and the order that an `earlier` model gave them. New ones follow.

    The id of a class that was dropped is not given to another. If the lists share no class, or a
    name repeats, there is nothing to go by, and `classes` stay as they are.
    """
    matches = match_classes(classes, earlier)
    known = {
        match: category for category, match in zip(classes, matches, strict=True) if match >= 0
    }
    if not known or len({tidy(str(category)) for category in classes}) < len(classes):
        return list(classes)
    grown = [known[match]._replace(id=earlier[match].id) for match in sorted(known)]
    taken_ids = {id_key(category.id) for category in earlier}
    highest_id = max((key for key in taken_ids if isinstance(key, int)), default=0)
    for category in (each for each, match in zip(classes, matches, strict=True) if match < 0):
        key = id_key(category.id)
        if isinstance(key, int) or key in taken_ids:
            highest_id = max(highest_id + 1, key if isinstance(key, int) else 0)
            category = category._replace(id=highest_id)
        grown.append(category)
    return grown
