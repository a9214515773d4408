"""Stream a reader's records into the columns of a store."""

import json
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import numpy as np

from steadydet.core.classes import MAX_CLASSES, Id, id_order
from steadydet.core.errors import InputError, brief
from steadydet.core.files import write_json
from steadydet.core.geometry.instances import Flags, Ints
from steadydet.core.geometry.masks import Rle
from steadydet.core.limits import MAX_OBJECTS_PER_IMAGE, too_many_objects
from steadydet.core.problems import Problems
from steadydet.data.box_check import (
    CORNERS_AS_SIDES,
    edge_problems,
    look_like_corners,
    repeated,
    shape_problems,
)
from steadydet.data.columns import (
    Blobs,
    BlobWriter,
    ColumnWriter,
    pack_mask,
    read_column,
    unpack_mask,
    write_column,
)
from steadydet.data.store import CROWD, DIFFICULT, STORE_VERSION
from steadydet.formats.readers.coco import OBJECT_PLACE, object_place
from steadydet.formats.records import (
    NUMBER_BITS,
    ClassRecord,
    ImageRecord,
    LeftOut,
    ObjectRecord,
    Record,
    id_key,
    place_of,
)

_OBJECTS_AT_ONCE = 256
_CHUNK_OBJECTS = 1 << 16
_CORNERS_SAMPLED = 500
_NOMINAL_SIDE = 1000  # Coordinates from 0 to 1 are checked as if the image had this size.


class _Links:
    """Gives each id a slot on first sight, since an object may precede its image or class."""

    def __init__(self, source: object, noun: str) -> None:
        self._source, self._noun = source, noun
        self._slots: dict[Id, int] = {}
        self._rows = array("q")  # For each slot, the row that declares it, or -1.
        self._first_use = array("q")
        self.declared = 0
        self._all_text = True

    def use(self, link: Id, position: int) -> int:
        slot = self._slots.setdefault(id_key(link), len(self._slots))
        if slot == len(self._rows):
            self._rows.append(-1)
            self._first_use.append(position)
        return slot

    def use_all(self, links: Sequence[Id], positions: Sequence[int]) -> list[int]:
        # Looking all ids up in one tight loop is faster, because the cache misses overlap.
        known = list(map(self._slots.get, links))
        return [
            self.use(link, position) if slot is None else slot
            for slot, link, position in zip(known, links, positions, strict=True)
        ]

    def declare(self, link: Id) -> None:
        slot = self.use(link, -1)
        if self._rows[slot] >= 0:
            raise InputError(
                f"{self._source}: {self._noun} id {brief(link)} is declared twice (entries "
                f"{self._rows[slot]} and {self.declared}). Give each {self._noun} its own id."
            )
        self._rows[slot] = self.declared
        self.declared += 1
        self._all_text &= isinstance(link, str)

    def rows(self) -> Ints:
        rows = np.array(self._rows, np.int64)
        if len(unknown := np.flatnonzero(rows < 0)):
            link = list(self._slots)[unknown[0]]
            raise InputError(
                f"{self._source}, {object_place(self._first_use[unknown[0]])}: the file declares "
                f"no {self._noun} with id {brief(link)} (undeclared ids: {len(unknown):,}). "
                f"Add the {self._noun}, or remove the annotations that name it."
            )
        return rows

    def id_ranks(self) -> Ints:
        """Each row's place among the sorted ids: numbers first, then strings."""
        # pycocotools puts the id "10" before "9", and that order breaks ties between scores.
        keys = sorted(self._slots, key=str) if self._all_text else id_order(self._slots)
        return np.argsort(np.fromiter((self._rows[self._slots[key]] for key in keys), np.int64))


class StoreBuilder:
    def __init__(
        self, folder: Path, source: object, problems: Problems, wording: str = OBJECT_PLACE
    ) -> None:
        self._wording = wording  # How messages word an object's place; see `place_of`.
        self._folder, self._source, self._problems = folder, source, problems
        self._classes: list[ClassRecord] = []
        self._image_links, self._class_links = _Links(source, "image"), _Links(source, "category")
        self._ids, self._names = BlobWriter(folder, "image_ids"), BlobWriter(folder, "image_names")
        self._places = BlobWriter(folder, "image_origins")
        self._paths = BlobWriter(folder, "image_paths")
        self._sizes = ColumnWriter(folder, "image_sizes", "q")
        self._xywh = ColumnWriter(folder, "xywh", "d")
        self._areas = ColumnWriter(folder, "areas", "d")
        self._flags = ColumnWriter(folder, "flags", "B")
        self._masks = BlobWriter(folder, "masks")
        # Per object: position, image slot, class slot, and an RLE's width and height.
        self._scratch = ColumnWriter(folder, "scratch", "q")
        self._mask_count = self._crowd_count = 0
        self._objects_per_slot = np.zeros(0, np.int32)
        self._left_out: Counter[Id] = Counter()

    def build(
        self, records: Iterable[Record], digest: str | Callable[[], str], *, shares: bool = False
    ) -> None:
        """`digest` may be known only after the records. For `shares`, see `Store.has_shares`."""
        waiting: list[ObjectRecord] = []
        for record in records:
            if isinstance(record, ObjectRecord):
                waiting.append(record)
                if len(waiting) == _OBJECTS_AT_ONCE:
                    self._add_objects(waiting)
            elif isinstance(record, ImageRecord):
                self._add_image(record)
            elif isinstance(record, LeftOut):
                self._left_out[id_key(record.class_id)] += 1
            else:
                self._add_class(record)
        self._add_objects(waiting)
        for column in vars(self).values():
            if isinstance(column, ColumnWriter | BlobWriter):
                column.flush()
        if not self._image_links.declared:
            raise InputError(f"{self._source} lists no images. Export the data set again.")
        classes, counts = self._link_objects(shares)
        (self._folder / "scratch.q").unlink()
        files = sorted(filter(Path.is_file, self._folder.iterdir()))
        meta = {
            "version": STORE_VERSION,
            "digest": digest if isinstance(digest, str) else digest(),
            "classes": [(entry.id, entry.name) for entry in classes],
            "class_counts": counts,
            "listed_counts": self._listed_counts(classes, counts),
            "has_shares": shares and not read_column(self._folder, "image_sizes", "q").all(),
            "wording": self._wording,
            "masks": self._mask_count,
            "crowds": self._crowd_count,
            "problems": asdict(self._problems),
            "files": {file.name: file.stat().st_size for file in files},
        }
        write_json(self._folder / "meta.json", meta)

    def _listed_counts(self, classes: list[ClassRecord], counts: list[int]) -> dict[str, int]:
        names = {_link(entry): entry.name for entry in self._classes}
        listed: Counter[str] = Counter()
        for entry, count in zip(classes, counts, strict=True):
            listed[entry.name] += count
        for link, count in self._left_out.items():
            listed[names.get(link, str(link))] += count
        return dict(listed)

    def _add_class(self, record: ClassRecord) -> None:
        if len(self._classes) == MAX_CLASSES:
            raise InputError(
                f"{self._source} has over {MAX_CLASSES:,} classes, which is the limit. "
                "Merge or remove some."
            )
        self._class_links.declare(_link(record))
        self._classes.append(record)

    def _add_image(self, record: ImageRecord) -> None:
        self._image_links.declare(record.id)
        self._ids.append(json.dumps(record.id).encode())
        self._names.append(record.name.encode(errors="surrogatepass"))
        self._places.append(record.place.encode(errors="surrogatepass"))
        self._paths.append(record.path.encode(errors="surrogatepass"))
        self._sizes.extend((record.width, record.height))

    def _add_objects(self, records: list[ObjectRecord]) -> None:
        if not records:
            return
        positions, images, labels, xywh, areas, crowd, masks, difficult = zip(*records, strict=True)
        slots = self._image_links.use_all(images, positions)
        self._refuse_crowding(np.array(slots), positions)
        links = [
            positions,
            slots,
            self._class_links.use_all(labels, positions),
            [mask.width if type(mask) is Rle else 0 for mask in masks],
            [mask.height if type(mask) is Rle else 0 for mask in masks],
        ]
        self._scratch.extend(np.array(links, "q").T.tobytes())
        self._xywh.extend(np.fromiter(chain.from_iterable(xywh), "d").tobytes())
        self._areas.extend(areas)
        flags = CROWD * np.array(crowd, np.uint8) + DIFFICULT * np.array(difficult, np.uint8)
        self._flags.extend(flags.tobytes())
        self._masks.extend(list(map(pack_mask, masks)))
        self._mask_count += len(masks) - masks.count(None)
        self._crowd_count += sum(crowd)
        records.clear()

    def _refuse_crowding(self, slots: Ints, positions: Sequence[int]) -> None:
        if slots.max() >= len(self._objects_per_slot):
            self._objects_per_slot = np.pad(self._objects_per_slot, (0, int(slots.max()) + 1))
        np.add.at(self._objects_per_slot, slots, np.int32(1))
        if (counts := self._objects_per_slot[slots]).max() > MAX_OBJECTS_PER_IMAGE:
            self._places.flush()
            place = next(self._object_places([positions[int(counts.argmax())]]))
            raise too_many_objects(f"{self._source}, {place}")

    def _link_objects(self, shares: bool) -> tuple[list[ClassRecord], list[int]]:
        folder = self._folder
        scratch = read_column(folder, "scratch", "q").reshape(-1, 5)
        write_column(folder, "positions", np.ascontiguousarray(scratch[:, 0]))
        labels = self._class_links.rows()[scratch[:, 2]]
        counts = np.bincount(labels, minlength=len(self._classes))
        kept = self._real_classes(counts)
        renumbered = np.zeros(len(counts), np.int64)
        renumbered[kept] = np.arange(len(kept))
        write_column(folder, "labels", renumbered[labels])
        del labels
        images = self._image_links.rows()[scratch[:, 1]]
        per_image = np.bincount(images, minlength=self._image_links.declared)
        offsets = np.concatenate([[0], per_image.cumsum()])
        write_column(folder, "object_offsets", offsets)
        write_column(folder, "object_rows", np.argsort(images, kind="stable"))
        write_column(folder, "image_id_ranks", self._image_links.id_ranks())
        self._check_geometry(scratch, images, shares)
        self._check_repeats(scratch, offsets)
        if self._wording == OBJECT_PLACE and len(images):  # Only COCO's four values have no names.
            self._check_for_corners(scratch, images)
        return [self._classes[row] for row in kept], counts[kept].tolist()

    def _real_classes(self, counts: Ints) -> list[int]:
        """The classes' rows in id order, without the unused parent class that Roboflow adds."""
        by_id = {id_key(entry.id): row for row, entry in enumerate(self._classes)}
        rows = [by_id[key] for key in id_order(by_id)]
        if len(rows) < 2 or counts[rows[0]]:
            return rows
        first, *others = [self._classes[row] for row in rows]
        is_parent = first.parent == "none" and all(entry.parent == first.name for entry in others)
        return rows[1:] if is_parent else rows

    def _check_geometry(self, scratch: Ints, images: Ints, shares: bool) -> None:
        image_sizes = read_column(self._folder, "image_sizes", "q").reshape(-1, 2).copy()
        boxes = read_column(self._folder, "xywh", "d").reshape(-1, 4)
        for start in range(0, len(images), _CHUNK_OBJECTS):
            part = slice(start, start + _CHUNK_OBJECTS)
            positions, rle_sizes = scratch[part, 0], scratch[part, 3:]
            owners, has_rle = images[part], rle_sizes[:, 0] > 0
            # An image with no declared size takes the size of its first RLE.
            sizing_rles = np.flatnonzero(has_rle & (image_sizes[owners, 0] == 0))
            unsized, first = np.unique(owners[sizing_rles], return_index=True)
            image_sizes[unsized] = rle_sizes[sizing_rles[first]]
            sizes = image_sizes[owners]
            wrong = np.flatnonzero(has_rle & (rle_sizes != sizes).any(axis=1))
            if len(wrong):
                row = wrong[0]
                raise InputError(
                    f"{self._source}, {object_place(positions[row])}: the RLE's size is "
                    f"{rle_sizes[row, ::-1].tolist()}, but its image's [height, width] is "
                    f"{sizes[row, ::-1].tolist()}. Encode the mask at the image's size."
                )
            xywh = boxes[part]
            if shares:
                xywh = xywh * np.where(sizes[:, :1], 1, _NOMINAL_SIDE)
                sizes = np.where(sizes, sizes, _NOMINAL_SIDE)
            for kind, faulty in (shape_problems(xywh, sizes) | edge_problems(xywh, sizes)).items():
                self._add_problem(kind, positions, faulty)
        write_column(self._folder, "image_sizes", image_sizes)

    def _check_for_corners(self, scratch: Ints, images: Ints) -> None:
        folder, rows = self._folder, np.arange(0, len(images), -(-len(images) // _CORNERS_SAMPLED))
        masks = map(unpack_mask, map(Blobs(folder, "masks").__getitem__, rows.tolist()))
        if look_like_corners(
            read_column(folder, "xywh", "d").reshape(-1, 4)[rows],
            read_column(folder, "image_sizes", "q").reshape(-1, 2)[images[rows]],
            read_column(folder, "areas", "d")[rows],
            np.array([mask.xywh() if mask else (np.nan,) * 4 for mask in masks]),
        ):
            self._add_problem(CORNERS_AS_SIDES, scratch[:, 0], np.ones(len(images), bool))

    def _check_repeats(self, scratch: Ints, offsets: Ints) -> None:
        boxes = read_column(self._folder, "xywh", "d").reshape(-1, 4)
        by_image = read_column(self._folder, "object_rows", "q")
        cuts = offsets[offsets.searchsorted(np.arange(0, offsets[-1], _CHUNK_OBJECTS))]
        for rows in np.split(by_image, cuts[1:]):  # Each part holds whole images.
            positions, images, labels = scratch[rows, :3].T
            kind = "duplicate objects, with another's class and box, are kept"
            self._add_problem(kind, positions, repeated(images, labels, boxes[rows]))

    def _add_problem(self, kind: str, positions: Ints, faulty: Flags) -> None:
        if faulty.any():
            places = self._object_places(map(int, positions[faulty]))
            self._problems.add_many(kind, int(faulty.sum()), places)

    def _object_places(self, positions: Iterable[int]) -> Iterator[str]:
        origins = Blobs(self._folder, "image_origins")
        for position in positions:
            origin = origins[position >> NUMBER_BITS] if "{image}" in self._wording else b""
            yield place_of(position, self._wording, origin.decode(errors="surrogatepass"))


def _link(entry: ClassRecord) -> Id:
    return id_key(entry.id if entry.link is None else entry.link)
