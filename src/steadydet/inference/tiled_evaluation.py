"""Detections for evaluating in tiles, and the memory that they take."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial

import numpy as np

from steadydet.core.geometry.instances import Ints
from steadydet.core.geometry.paste import SoftDetections
from steadydet.core.geometry.resize import Resize
from steadydet.core.geometry.tiles import Tiling
from steadydet.core.reporter import Reporter
from steadydet.data.dataset import Split
from steadydet.data.pixels.decode import Header, UnreadableImageError
from steadydet.data.pixels.photo import Photo
from steadydet.inference.batching import EvaluationContext
from steadydet.inference.detecting import Finder, ViewDetections, needed_scale, view_canvas
from steadydet.inference.overlap import Steps, overlapped
from steadydet.runtime.forecast import Workload


def detect_in_tiles(
    context: EvaluationContext, split: Split, images: Ints, tile: int, reporter: Reporter
) -> Generator[tuple[int, SoftDetections], None, None]:
    """Yields each image's row with its best `max_dets` detections, as without tiles."""
    finder = Finder(context, tile, 0.0, reporter.progress)

    def best(image: int, views: ViewDetections) -> tuple[int, SoftDetections]:
        objects, most = finder.objects(views), context.model.spec.max_dets
        return image, objects.select(np.arange(min(len(objects.scores), most)))

    def alone(image: int) -> tuple[int, SoftDetections]:
        try:
            return best(image, finder.find(_photo(split, image)))
        except UnreadableImageError as error:
            return image, context.skip_unreadable(split, image, str(error))

    return overlapped(images.tolist(), Steps(partial(_photo, split), alone, best), finder)


def with_tiles(workload: Workload, split: Split, tile: int, resize: Resize) -> Workload:
    """With tiles, the main process holds a decoded image and every tile's detections, and the
    workers decode nothing.
    """
    firsts = np.unique(split.frames[split.images], axis=0, return_index=True)[1]
    photos = [_photo(split, image) for image in split.images[firsts].tolist()]
    held = max(photo.decoding_bytes(needed_scale(photo.size, tile, resize)) for photo in photos)
    held += max(_tile_count(photo.size, tile) for photo in photos) * workload.detections_bytes
    canvases = [view_canvas(photo.size, tile, resize) for photo in photos]
    canvas = max([workload.canvas, *canvases], key=lambda sides: sides[0] * sides[1])
    return replace(
        workload,
        canvas=canvas,
        scored_canvas=canvas,
        decode_bytes=0,
        metric_bytes=workload.metric_bytes + held,
    )


def count_views(split: Split, tile: int | None) -> int:
    """How many pictures the model sees in an evaluation: each image, and each of its tiles."""
    if not tile:
        return len(split)
    sizes, counts = np.unique(split.frames[split.images, :2], axis=0, return_counts=True)
    tiles = [_tile_count(size, tile) for size in sizes.tolist()]
    return len(split) + int(counts @ tiles)


def _tile_count(size: tuple[int, int], tile: int) -> int:
    return len(Tiling(size, tile).windows) if max(size) > tile else 0


def _photo(split: Split, image: int) -> Photo:
    width, height, orientation, cost = split.frames[image].tolist()[:4]
    sides = (height, width) if orientation >= 5 else (width, height)
    return Photo(split.path(image), Header(*sides, orientation, cost))
