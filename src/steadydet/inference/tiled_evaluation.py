"""Detections for `eval --tile`, and the memory that they take."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from steadydet.core.geometry.instances import Ints
from steadydet.core.geometry.paste import SoftDetections
from steadydet.core.geometry.resize import Resize
from steadydet.core.reporter import Reporter
from steadydet.data.dataset import Split
from steadydet.data.loading.batches import plain_job
from steadydet.data.loading.sample import failed_sample
from steadydet.data.pixels.decode import Header, UnreadableImageError
from steadydet.data.pixels.photo import Photo
from steadydet.inference.detecting import Finder, Found, needed_scale, tile_size
from steadydet.inference.evaluation import Means
from steadydet.inference.overlap import Steps, overlapped
from steadydet.runtime.forecast import Workload


def detect_in_tiles(
    tile: int, reporter: Reporter, means: Means, split: Split, images: Ints
) -> Iterator[tuple[int, SoftDetections]]:
    """For `Evaluator`. As without tiles, an image keeps its best `max_dets` detections."""
    spec, finder = means.model.spec, Finder(means, tile, 0.0, reporter.progress)

    def best(image: int, found: Found) -> tuple[int, SoftDetections]:
        objects = finder.objects(found)
        return image, objects.select(np.arange(min(len(objects.scores), spec.max_dets)))

    def alone(image: int) -> tuple[int, SoftDetections]:
        try:
            return best(image, finder.find(_photo(split, image), lambda: means.spare_ram))
        except UnreadableImageError as error:
            sample = failed_sample(plain_job(split, image, spec.resizing), str(error))
            means.unreadable.note(sample, split, "its objects count as missed")
            return image, SoftDetections.nothing(split.size(image))

    steps = Steps(partial(_photo, split), alone, best)
    return overlapped(images.tolist(), steps, finder, lambda: means.spare_ram)


def with_tiles(workload: Workload, split: Split, tile: int, resize: Resize) -> Workload:
    """The largest image is held here while its tiles run, and the workers decode nothing."""
    firsts = np.unique(split.frames[split.images], axis=0, return_index=True)[1]
    photos = [_photo(split, image) for image in split.images[firsts].tolist()]
    held = max(photo.decoding_bytes(needed_scale(photo.size, tile, resize)) for photo in photos)
    canvases = [resize.canvas([resize.fitted(*tile_size(photo.size, tile))]) for photo in photos]
    canvas = max([workload.canvas, *canvases], key=lambda sides: sides[0] * sides[1])
    return replace(
        workload,
        canvas=canvas,
        scored_canvas=canvas,
        decode_bytes=0,
        metric_bytes=workload.metric_bytes + held,
    )


def _photo(split: Split, image: int) -> Photo:
    width, height, orientation, cost = split.frames[image].tolist()[:4]
    sides = (height, width) if orientation >= 5 else (width, height)
    return Photo(split.path(image), Header(*sides, orientation, cost))
