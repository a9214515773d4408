"""Run a model on one image, whole or in tiles, in the image's own pixels."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steadydet.core.instances import Ints
from steadydet.core.paste import SoftDetections
from steadydet.core.resize import Resize
from steadydet.core.tiles import Mosaic
from steadydet.data.batches import plain_job
from steadydet.data.dataset import Split
from steadydet.data.images import Header, UnreadableImageError
from steadydet.data.photo import Photo, Pixels
from steadydet.data.sample import Job, Sample, failed_sample
from steadydet.data.warp import Warp
from steadydet.run.evaluation import Means, predict
from steadydet.run.forecast import Workload
from steadydet.run.governor import Phase


class Found(NamedTuple):
    objects: SoftDetections
    capped: bool  # Some view held as many as the model may return, so there may be more.
    has_more_frames: bool


def tile_size(size: tuple[int, int], tile: int | None) -> tuple[int, int]:
    return (min(size[0], tile), min(size[1], tile)) if tile else size


def needed_scale(size: tuple[int, int], tile: int | None, resize: Resize) -> float:
    """The share of an image's detail that the model gets to see."""
    width, height = tile_size(size, tile)
    return max(Warp((0, 0, width, height), *resize.fitted(width, height)).scale)


def detect(
    means: Means, photo: Photo, tile: int | None, least: float, progress: Callable[[str], None]
) -> Found:
    """Detections that score `least` or more. Raises UnreadableImageError."""
    governor, spec, size = means.governor, means.model.spec, photo.size
    scale, capped = needed_scale(size, tile, spec.resizing), False

    def look(sample: Sample) -> SoftDetections:
        nonlocal capped
        means.stop.check()
        work = partial(predict, means.model, governor.device, sample)
        found = governor.survive(work, Phase.EVALUATION)
        capped |= bool((found.scores >= least).sum() >= spec.max_dets)
        return found

    pixels = governor.survive(partial(photo.decoded, scale), Phase.LOADING)
    mosaic = Mosaic(size, tile, least) if tile and max(size) > tile else None
    if mosaic:
        for number, window in enumerate(mosaic.windows, 1):
            mosaic.add(look(_sample(pixels, window, spec.resizing)))
            governor.review(Phase.EVALUATION)
            progress(f"tile {number:,}/{len(mosaic.windows):,}")
    whole, has_more_frames = _sample(pixels, (0, 0, *size), spec.resizing), pixels.has_more_frames
    del pixels
    found = look(whole)
    if mosaic:
        mosaic.add_overview(found)
    found = mosaic.merged() if mosaic else found.select(np.flatnonzero(found.scores >= least))
    return Found(found, capped, has_more_frames)


def detect_in_tiles(
    tile: int, progress: Callable[[str], None], means: Means, split: Split, images: Ints
) -> Iterator[tuple[int, SoftDetections]]:
    """For `Evaluator`. As without tiles, an image keeps its best `max_dets` detections."""
    spec = means.model.spec
    for image in images.tolist():
        try:
            found = detect(means, _photo(split, image), tile, 0.0, progress).objects
        except UnreadableImageError as error:
            found = SoftDetections.nothing(split.size(image))
            sample = failed_sample(plain_job(split, image, spec.resizing), str(error))
            means.unreadable.note(sample, split, "its objects count as missed")
        yield image, found.select(np.arange(min(len(found.scores), spec.max_dets)))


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


def _sample(pixels: Pixels, window: tuple[int, int, int, int], resize: Resize) -> Sample:
    width, height = window[2] - window[0], window[3] - window[1]
    fitted = resize.fitted(width, height)
    job = Job(0, Path(), 1, Warp((0, 0, width, height), *fitted))
    return Sample(job, np.asarray(pixels.view(window, fitted)), None)
