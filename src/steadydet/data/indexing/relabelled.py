"""A store with other classes. It shares the boxes and masks of the store that it comes from."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from steadydet.core.classes import Category
from steadydet.core.files import write_json
from steadydet.data.columns import Blobs, read_column, write_column
from steadydet.data.indexing.cache import cache_key, cached_store
from steadydet.data.store import CROWD, Store

LEFT_OUT = -1


def relabelled(store: Store, classes: Sequence[Category], new_labels: Sequence[int]) -> Store:
    """`new_labels` has, for each of the store's classes, its index in `classes` or LEFT_OUT.

    The digest stays, since it stands for the label files.
    """

    def build(folder: Path) -> None:
        # The appended entry serves the objects that were left out before.
        labels = np.array([*new_labels, LEFT_OUT])[read_column(store.folder, "labels", "q")]
        rows = read_column(store.folder, "object_rows", "q")
        is_kept = labels[rows] != LEFT_OUT
        kept_before, rows = np.concatenate([[0], is_kept.cumsum()]), rows[is_kept]
        offsets = kept_before[read_column(store.folder, "object_offsets", "q")]
        for name, column in {
            "labels": labels,
            "object_rows": rows,
            "object_offsets": offsets,
        }.items():
            write_column(folder, name, column)
        changes = {
            "base": store.base.name,
            "classes": list(classes),
            "class_counts": np.bincount(labels[rows], minlength=len(classes)).tolist(),
            "listed_counts": _listed_counts(store, classes, new_labels),
            "masks": int(np.count_nonzero(Blobs(store.base, "masks").lengths()[rows])),
            "crowds": int(np.count_nonzero(read_column(store.base, "flags", "B")[rows] & CROWD)),
            "files": {file.name: file.stat().st_size for file in folder.iterdir()},
        }
        meta = json.loads((store.folder / "meta.json").read_bytes())
        write_json(folder / "meta.json", meta | changes)

    if list(classes) == store.classes and list(new_labels) == list(range(len(classes))):
        return store
    key = cache_key(store.folder.name, list(classes), list(new_labels))
    return cached_store(store.folder.parent, key, False, build)


def _listed_counts(
    store: Store, classes: Sequence[Category], new_labels: Sequence[int]
) -> dict[str, int]:
    by_name = dict(zip(map(str, store.classes), new_labels, strict=True))
    counts: Counter[str] = Counter()
    for name, count in store.listed_counts.items():
        if (label := by_name.get(name, LEFT_OUT)) != LEFT_OUT:
            counts[str(classes[label])] += count
    return dict(counts)
