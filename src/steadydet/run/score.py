"""Score a results file against a data set, holding one image's detections at a time."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from steadydet.config.schema import ScoreOptions
from steadydet.core.errors import InputError, brief
from steadydet.core.instances import Detections, Floats, Ints
from steadydet.core.masks import Mask, Rle
from steadydet.core.problems import Problems, Say
from steadydet.data.cache import cache_folder
from steadydet.data.columns import (
    Blobs,
    BlobWriter,
    ColumnWriter,
    pack_mask,
    read_column,
    unpack_mask,
)
from steadydet.data.dataset import DataOptions, open_labels
from steadydet.data.store import Store
from steadydet.formats.coco_results import read_results
from steadydet.formats.layout import Layout
from steadydet.formats.records import id_key
from steadydet.metrics.scorer import Scorer, report_cap, report_maskless


def score_file(
    data: Path, detections: Path, options: ScoreOptions, cache_dir: Path | None, say: Say
) -> dict[str, Any]:
    source = Layout(data).scoring_file()
    if source != data:
        say(f"Scoring against {source}.")
    store = open_labels(source, DataOptions(cache_dir=cache_dir), say)
    if options.protocol == "coco":
        report_cap(store.objects_per_image(), options.max_dets, say)
    elif "max_dets" in options.model_fields_set:
        say("--max-dets has no effect: the VOC protocols score every detection.")
    if store.object_count == store.crowd_count:
        say(f"{source} has no objects to find (crowds do not count), so AP is undefined (-1).")
    # A results file can be in any order and larger than RAM, so it is spooled into columns.
    cache = cache_folder(cache_dir)
    try:
        with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as name:
            return _score(store, source, _Spool(Path(name), detections, store, say), options, say)
    except OSError as error:
        raise InputError(
            f"{cache}: cannot copy the detections here to sort them ({error.strerror}). "
            "Free some space, or choose another folder with --cache-dir."
        ) from error


class _Spool:
    def __init__(self, folder: Path, path: Path, store: Store, say: Say) -> None:
        self.path = path
        self.count = self.with_box = self.with_mask = 0
        self._write(folder, store, say)
        self._numbers = read_column(folder, "numbers", "d").reshape(-1, 6)
        self._links = read_column(folder, "links", "q").reshape(-1, 3)
        self._masks = Blobs(folder, "masks")
        self._order = np.argsort(self._links[:, 0], kind="stable")
        self._ends = np.bincount(self._links[:, 0], minlength=len(store)).cumsum()

    def _write(self, folder: Path, store: Store, say: Say) -> None:
        images = {id_key(store.image_id(image)): image for image in range(len(store))}
        labels = {id_key(category.id): label for label, category in enumerate(store.classes)}
        numbers, links = ColumnWriter(folder, "numbers", "d"), ColumnWriter(folder, "links", "q")
        masks, problems = BlobWriter(folder, "masks"), Problems()
        for position, (image_id, class_id, score, xywh, mask) in enumerate(read_results(self.path)):
            image, label = images.get(id_key(image_id)), labels.get(id_key(class_id))
            if image is None:
                raise InputError(
                    f"{self.path}, detection [{position}]: the data set has no image with id "
                    f"{brief(image_id)}. Score against the set that the detections were made on."
                )
            if label is None:
                problems.add(
                    "detections of a category that the data set lacks are not scored",
                    f"[{position}] has id {brief(class_id)}",
                )
                continue
            self.count += 1
            self.with_box += xywh is not None
            self.with_mask += mask is not None
            if xywh is None:  # As in pycocotools, its mask then gives its box and its size.
                assert mask is not None
                numbers.extend((*mask.xywh(), mask.area(), score))
            else:
                numbers.extend((*xywh, xywh[2] * xywh[3], score))
            links.extend((image, label, position))
            masks.append(pack_mask(mask))
        for column in (numbers, links, masks):
            column.flush()
        problems.report(self.path, say)

    def rows(self, image: int) -> Ints:
        return self._order[self._ends[image - 1] if image else 0 : self._ends[image]]

    def masks(self, rows: Ints) -> list[Mask | None]:
        return [unpack_mask(self._masks[row]) for row in rows]

    def detections(self, rows: Ints, masks: list[Rle] | None) -> tuple[Detections, Floats]:
        numbers = self._numbers[rows]
        return Detections(numbers[:, :4], self._links[rows, 1], numbers[:, 5], masks), numbers[:, 4]

    def place(self, row: int) -> str:
        return f"{self.path}, detection [{self._links[row, 2]}]"


def _score(
    store: Store, source: Path, spool: _Spool, options: ScoreOptions, say: Say
) -> dict[str, Any]:
    iou_types = _iou_types(store, source, spool, options.iou_type, say)
    if "segm" in iou_types:
        report_maskless(store, source, say)
    scorer = Scorer(store, iou_types, options.max_dets, options.protocol)
    for image in range(len(store)):
        rows, size, masks = spool.rows(image), (0, 0), None
        if "segm" in iou_types:
            size, masks = _masks_at_image_size(store, source, image, spool, rows)
        scorer.update(image, size, *spool.detections(rows, masks))
    return scorer.result()


def _iou_types(store: Store, source: Path, spool: _Spool, asked: str | None, say: Say) -> list[str]:
    obstacle = None
    if not store.mask_count:
        obstacle = f"{source} has no masks"
    elif spool.with_mask < spool.count:
        obstacle = f"{spool.count - spool.with_mask:,} detections in {spool.path} have no mask"
    if asked == "segm" and obstacle:
        raise InputError(f"Masks cannot be scored: {obstacle}. Use --iou-type bbox.")
    if asked:
        return [asked]
    if obstacle:
        if spool.with_mask:
            say(f"Only boxes are scored: {obstacle}.")
        return ["bbox"]
    return ["bbox", "segm"] if spool.with_box or not spool.count else ["segm"]


def _masks_at_image_size(
    store: Store, source: Path, image: int, spool: _Spool, rows: Ints
) -> tuple[tuple[int, int], list[Rle]]:
    masks = spool.masks(rows)
    sizes = ((mask.width, mask.height) for mask in masks if isinstance(mask, Rle))
    size = store.declared_size(image) or next(sizes, None)
    if size is None:
        if masks:
            raise InputError(
                f"{source}, images[{image}] has no width and height, which scoring polygons "
                "needs. Add them."
            )
        size = (1, 1)  # With no detections, only the number of objects counts.
    width, height = size
    fitted = []
    for row, mask in zip(rows, masks, strict=True):
        assert mask is not None
        fitted.append(rle := mask.to_rle(height, width))
        if (rle.width, rle.height) != size:
            raise InputError(
                f"{spool.place(row)}: the mask is {rle.width} x {rle.height} pixels, but its image "
                f"is {width} x {height}. Encode masks at the image's original size."
            )
    return size, fitted
