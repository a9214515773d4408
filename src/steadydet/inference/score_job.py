"""Score a results file against a data set, holding one image's detections at a time."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from steadydet.config.options import ScoreOptions
from steadydet.core.errors import InputError
from steadydet.core.geometry.instances import Detections, Floats, Ints
from steadydet.core.geometry.masks import Rle
from steadydet.core.reporter import Reporter
from steadydet.data.dataset import open_labels, open_split
from steadydet.data.indexing.cache import cache_folder, writing_to
from steadydet.data.options import DataOptions
from steadydet.data.spool import Spool, Spooled
from steadydet.data.store import Store
from steadydet.formats.sources import LabelSet, Source
from steadydet.metrics.scorer import Scorer, report_cap, report_maskless


def score_file(
    source: Source, detections: Path, options: ScoreOptions, where: DataOptions
) -> Scorer:
    store = open_labels(source, where)
    sizes = _image_sizes(store, source, where)
    if options.protocol == "coco":
        report_cap(store.objects_per_image(), options.max_dets, where.reporter)
    elif "max_dets" in options.model_fields_set:
        where.reporter.note("--max-dets has no effect: the VOC protocols score every detection.")
    if store.object_count == store.crowd_count:
        where.reporter.note(
            f"{source} has no objects to find (crowds do not count), so AP is undefined (-1)."
        )
    cache = cache_folder(where.cache_dir)
    with (
        writing_to(cache, "cannot copy the detections here"),
        tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as name,
    ):
        spool = Spool(Path(name), detections, store, where.reporter)
        return _Scoring(store, sizes, source, spool).run(options, where.reporter)


def _image_sizes(store: Store, source: Source, where: DataOptions) -> Ints:
    """Each image's size, or 0 x 0 if unknown. Some formats store none, so the files are read."""
    if store.has_shares:
        image = int(store.sizes[:, 0].argmin())
        raise InputError(
            f"{source}, {store.image_place(image)}: its boxes are shares of an image's size, and "
            f"{store.image_path(image)} is missing or corrupt, so they cannot be scored in pixels. "
            "Restore the images, or name their folder with --images DIR."
        )
    if isinstance(source, LabelSet) and store.mask_count and not store.sizes.all():
        frames = open_split(source, where.without_notes(), tolerant=True).frames
        return np.where(store.sizes, store.sizes, frames[:, :2])
    return store.sizes


@dataclass(frozen=True)
class _Scoring:
    store: Store
    sizes: Ints
    source: Source
    spool: Spool

    def run(self, options: ScoreOptions, reporter: Reporter) -> Scorer:
        spool, iou_types = self.spool, self._iou_types(options.iou_type, reporter)
        if "segm" in iou_types:
            report_maskless(self.store, self.source, reporter)
        scorer = Scorer(self.store, iou_types, options.max_dets, options.protocol)
        for rows in spool.images(masks="segm" in iou_types or spool.with_box < spool.count):
            box_areas = _fill_boxes(rows) if "bbox" in iou_types else None
            size, masks, mask_areas = (0, 0), None, None
            if "segm" in iou_types:
                size, masks = self._masks_at_image_size(rows)
                mask_areas = None if np.isnan(rows.mask_areas).any() else rows.mask_areas
            detections = Detections(rows.xywh, rows.labels, rows.scores, masks)
            scorer.update(rows.image, size, detections, box_areas, mask_areas)
        return scorer

    def _iou_types(self, asked: str | None, reporter: Reporter) -> list[str]:
        spool, obstacle = self.spool, None
        if not self.store.mask_count:
            obstacle = f"{self.source} has no masks"
        elif spool.with_mask < spool.count:
            obstacle = f"{spool.count - spool.with_mask:,} detections in {spool.path} have no mask"
        if asked == "segm" and obstacle:
            raise InputError(f"Masks cannot be scored: {obstacle}. Use --iou-type bbox.")
        if asked:
            return [asked]
        if obstacle:
            if spool.with_mask:
                reporter.note(f"Only boxes are scored: {obstacle}.")
            return ["bbox"]
        return ["bbox", "segm"] if spool.with_box or not spool.count else ["segm"]

    def _masks_at_image_size(self, rows: Spooled) -> tuple[tuple[int, int], list[Rle]]:
        width, height = self.sizes[rows.image].tolist()
        drawn = ((mask.width, mask.height) for mask in rows.masks if isinstance(mask, Rle))
        size = (width, height) if width else next(drawn, None)
        if size is None:
            if rows.masks:
                raise InputError(
                    f"{self.source}, {self.store.image_place(rows.image)} has no width and height, "
                    "which scoring polygons needs. Add them."
                )
            size = (1, 1)  # With no detections, only the number of objects counts.
        width, height = size
        fitted = [mask.to_rle(height, width) for mask in rows.masks if mask is not None]
        for position, rle in zip(rows.positions.tolist(), fitted, strict=True):
            if rle.width != width or rle.height != height:
                raise InputError(
                    f"{self.spool.path}, detection [{position}]: the mask is {rle.width} x "
                    f"{rle.height} pixels, but its image is {width} x {height}. Encode masks at "
                    "the image's original size."
                )
        return size, fitted


def _fill_boxes(rows: Spooled) -> Floats:
    """Give a detection with no box its mask's box and area, as pycocotools does. Returns areas."""
    areas = rows.xywh[:, 2] * rows.xywh[:, 3]
    for row in np.isnan(rows.xywh[:, 0]).nonzero()[0].tolist():
        mask = rows.masks[row]
        assert mask is not None
        rows.xywh[row], areas[row] = mask.xywh(), mask.area()
    return areas
