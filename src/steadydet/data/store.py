"""The column store: a data set's labels, memory-mapped, with no Python object per annotation."""

import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from steadydet.core.classes import Category, Id
from steadydet.core.geometry.instances import Floats, Ints, Objects
from steadydet.core.problems import Problems
from steadydet.data.columns import Blobs, read_column, unpack_mask
from steadydet.formats.records import place_of

STORE_VERSION = 3
CROWD, DIFFICULT = 1, 2  # An object's flags.


class Store:
    """Object columns keep the file's order; `object_rows` groups them by image.

    A store with other classes holds only its labels and that grouping. The rest is in its `base`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        meta = json.loads((folder / "meta.json").read_bytes())
        for name, size in meta["files"].items():
            if (folder / name).stat().st_size != size:
                raise ValueError(f"{folder / name} is damaged")
        self.base = base = folder.with_name(meta.get("base", folder.name))
        self.digest: str = meta["digest"]
        self.classes = [Category(*entry) for entry in meta["classes"]]
        self.class_counts: list[int] = meta["class_counts"]
        # Objects by class name, including the faulty ones that were left out.
        self.listed_counts: dict[str, int] = meta["listed_counts"]
        # True if images of unknown size have their coordinates stored as fractions, from 0 to 1.
        self.has_shares: bool = meta["has_shares"]
        self.mask_count: int = meta["masks"]
        self.crowd_count: int = meta["crowds"]
        self.problems = Problems(**meta["problems"])

        self.sizes = read_column(base, "image_sizes", "q").reshape(-1, 2)  # Width, height.
        # COCO breaks ties between equal scores by image id.
        self.id_ranks = read_column(base, "image_id_ranks", "q")
        self._ids, self._names = Blobs(base, "image_ids"), Blobs(base, "image_names")
        self._offsets = read_column(folder, "object_offsets", "q")
        self._rows = read_column(folder, "object_rows", "q")
        self._xywh = read_column(base, "xywh", "d").reshape(-1, 4)
        self._areas = read_column(base, "areas", "d")
        self._labels = read_column(folder, "labels", "q")
        self._flags = read_column(base, "flags", "B")
        self._masks = Blobs(base, "masks")
        self._places, self._paths = Blobs(base, "image_origins"), Blobs(base, "image_paths")
        self._positions, self._wording = read_column(base, "positions", "q"), meta["wording"]

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def object_count(self) -> int:
        return len(self._rows)

    def objects_per_image(self) -> Ints:
        return np.diff(self._offsets)

    def class_counts_in(self, images: Ints) -> Ints:
        if len(images) == len(self):
            return np.array(self.class_counts, np.int64)
        chosen = np.zeros(len(self), bool)
        chosen[images] = True
        labels = self._labels[self._rows[np.repeat(chosen, self.objects_per_image())]]
        return np.bincount(labels, minlength=len(self.classes))

    def box_sides(self, first: int, end: int) -> Floats:
        """The width and height of each object in a range of images, in the images' order."""
        return self._xywh[self._rows[self._offsets[first] : self._offsets[end]], 2:]

    def image_id(self, image: int) -> Id:
        return json.loads(self._ids[image])

    def image_name(self, image: int) -> str:
        return self._names[image].decode(errors="surrogatepass")

    def image_place(self, image: int) -> str:
        """Where the labels list this image, for messages."""
        return self._places[image].decode(errors="surrogatepass") or f"images[{image}]"

    def object_place(self, image: int, index: int) -> str:
        """Where the labels list the object at `index` of `objects(image)`, for messages."""
        position = int(self._positions[self._rows[self._offsets[image] + index]])
        return place_of(position, self._wording, self.image_place(image))

    def image_path(self, image: int) -> Path | None:
        """The image's file, if it was paired with its label file while indexing."""
        path = self._paths[image]
        return self.base / path.decode(errors="surrogatepass") if path else None

    def unpaired_images(self) -> Ints:
        """The images that have no `image_path`."""
        return np.flatnonzero(self._paths.lengths() == 0)

    def declared_size(self, image: int) -> tuple[int, int] | None:
        """The width and height that the image's entry states, or else one of its masks."""
        width, height = self.sizes[image].tolist()
        return (width, height) if width else None

    def objects(self, image: int, *, masks: bool, only: Sequence[int] = ()) -> Objects:
        """All of an image's objects, unless `only` lists some."""
        rows = self._rows[self._offsets[image] : self._offsets[image + 1]]
        rows = rows[list(only)] if only else rows
        flags = self._flags[rows]
        return Objects(
            xywh=self._xywh[rows],
            labels=self._labels[rows],
            areas=self._areas[rows],
            crowd=flags & CROWD != 0,
            difficult=flags & DIFFICULT != 0,
            masks=[unpack_mask(self._masks[row]) for row in rows] if masks else [None] * len(rows),
        )


@lru_cache(maxsize=2)
def shared_store(folder: Path) -> Store:
    """Lets a worker open a store once, although each of its jobs names only the folder."""
    return Store(folder)
