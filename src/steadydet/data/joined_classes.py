"""One list of classes for several splits, which may list different classes or use other ids."""

from collections.abc import Iterable, Sequence

import numpy as np

from steadydet.core.classes import Category, match_classes
from steadydet.core.geometry.instances import Ints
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
