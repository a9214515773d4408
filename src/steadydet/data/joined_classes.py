"""One list of classes for several splits, whose own lists may differ in ids and in members."""

from collections.abc import Iterable, Sequence

import numpy as np

from steadydet.core.classes import Category, match_classes
from steadydet.core.geometry.instances import Ints
from steadydet.formats.records import id_key


def join_classes(lists: Iterable[Sequence[Category]]) -> tuple[list[Category], list[Ints]]:
    """The classes in order of appearance, and for each list its members' places among them.

    A class keeps its first id, unless another already has that.
    """
    joined: list[Category] = []
    places = []
    for classes in lists:
        matches = match_classes(classes, joined)
        taken = {id_key(own.id) for own in joined}
        wanted = taken | {id_key(own.id) for own in classes}
        spare = max((key for key in wanted if isinstance(key, int)), default=0)
        for row, own in enumerate(classes):
            if matches[row] < 0:
                matches[row] = len(joined)
                clashes = id_key(own.id) in taken
                joined.append(own._replace(id=(spare := spare + 1)) if clashes else own)
        places.append(np.array(matches, np.int64))
    return joined, places


def class_name(category: Category) -> str:
    return str(category.id) if category.name is None else category.name
