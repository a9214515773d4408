"""Score a results file against a data set, holding one image's detections at a time."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from steadydet.config.options import ScoreOptions
from steadydet.core.errors import InputError
from steadydet.core.geometry.instances import Detections, Floats, Ints
from steadydet.core.geometry.masks import Rle
from steadydet.core.reporter import Reporter
from steadydet.data.dataset import DataOptions, open_labels, open_split
from steadydet.data.indexing.cache import cache_folder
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
    try:
        with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as name:
            spool = Spool(Path(name), detections, store, where.reporter)
            return _score(store, sizes, source, spool, options, where.reporter)
    except OSError as error:
        raise InputError(
            f"{cache}: cannot copy the detections here to sort them ({error.strerror}). "
            "Free some space, or choose another folder with --cache-dir."
        ) from error


def _image_sizes(store: Store, source: Source, where: DataOptions) -> Ints:
    """0 x 0 where unknown. Some formats leave them to the images themselves."""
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


def _score(
    store: Store,
    sizes: Ints,
    source: Source,
    spool: Spool,
    options: ScoreOptions,
    reporter: Reporter,
) -> Scorer:
    iou_types = _iou_types(store, source, spool, options.iou_type, reporter)
    if "segm" in iou_types:
        report_maskless(store, source, reporter)
    scorer = Scorer(store, iou_types, options.max_dets, options.protocol)
    for own in spool.images(masks="segm" in iou_types or spool.with_box < spool.count):
        found, size = Detections(own.xywh, own.labels, own.scores), (0, 0)
        box_areas = _fill_boxes(own) if "bbox" in iou_types else None
        if "segm" in iou_types:
            size, masks = _masks_at_image_size(store, sizes, source, own, spool.path)
            found = replace(found, masks=masks)
        mask_areas = None if np.isnan(own.mask_areas).any() else own.mask_areas
        scorer.update(own.image, size, found, box_areas, mask_areas)
    return scorer


def _fill_boxes(own: Spooled) -> Floats:
    """Their areas. As in pycocotools, a detection with no box takes its mask's box and size."""
    areas = own.xywh[:, 2] * own.xywh[:, 3]
    for row in np.flatnonzero(np.isnan(own.xywh[:, 0])).tolist():
        mask = own.masks[row]
        assert mask is not None
        own.xywh[row], areas[row] = mask.xywh(), mask.area()
    return areas


def _iou_types(
    store: Store, source: Source, spool: Spool, asked: str | None, reporter: Reporter
) -> list[str]:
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
            reporter.note(f"Only boxes are scored: {obstacle}.")
        return ["bbox"]
    return ["bbox", "segm"] if spool.with_box or not spool.count else ["segm"]


def _masks_at_image_size(
    store: Store, sizes: Ints, source: Source, own: Spooled, path: Path
) -> tuple[tuple[int, int], list[Rle]]:
    image, masks = own.image, own.masks
    width, height = sizes[image].tolist()
    drawn = ((mask.width, mask.height) for mask in masks if isinstance(mask, Rle))
    size = (width, height) if width else next(drawn, None)
    if size is None:
        if masks:
            raise InputError(
                f"{source}, {store.image_place(image)} has no width and height, which scoring "
                "polygons needs. Add them."
            )
        size = (1, 1)  # With no detections, only the number of objects counts.
    width, height = size
    fitted = []
    for position, mask in zip(own.positions, masks, strict=True):
        assert mask is not None
        fitted.append(rle := mask.to_rle(height, width))
        if (rle.width, rle.height) != size:
            raise InputError(
                f"{path}, detection [{position}]: the mask is {rle.width} x {rle.height} pixels, "
                f"but its image is {width} x {height}. Encode masks at the image's original size."
            )
    return size, fitted
