"""Run a model on photos, whole or in tiles, in each photo's own pixels."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steadydet.core.geometry.paste import SoftDetections
from steadydet.core.geometry.resize import Resize
from steadydet.core.geometry.tiles import Mosaic
from steadydet.data.loading.sample import Job, Sample
from steadydet.data.pixels.photo import Photo, Pixels
from steadydet.data.pixels.warp import Warp
from steadydet.inference.batching import predict_each
from steadydet.inference.evaluation import Means
from steadydet.runtime.forecast import detections_bytes
from steadydet.runtime.governor import Phase

Window = tuple[int, int, int, int]
_UPLOAD_COPIES = 2  # One pinned buffer, which torch may round up twofold.


@dataclass
class Decoded:
    size: tuple[int, int]
    whole: Sample
    pixels: Pixels | None  # Only while there are tiles to cut from them.
    has_more_frames: bool


class Found(NamedTuple):
    whole: SoftDetections
    mosaic: Mosaic | None
    capped: bool  # Some view held as many as the model may return, so there may be more.
    has_more_frames: bool


class Need(NamedTuple):
    """What a photo takes when it shares the model with others."""

    views: int
    held_bytes: int  # Its pixels, their copies for the device, and its detections.
    decoding_bytes: int


def tile_size(size: tuple[int, int], tile: int | None) -> tuple[int, int]:
    return (min(size[0], tile), min(size[1], tile)) if tile else size


def needed_scale(size: tuple[int, int], tile: int | None, resize: Resize) -> float:
    """The share of an image's detail that the model gets to see."""
    width, height = tile_size(size, tile)
    return max(Warp((0, 0, width, height), *resize.fitted(width, height)).scale)


@dataclass(frozen=True)
class Finder:
    """`decode`, `detect`, then `objects`. The first and the last may run on any thread."""

    means: Means
    tile: int | None
    least: float  # Detections that score less are dropped.
    progress: Callable[[str], None]

    def find(self, photo: Photo, room: Callable[[], int]) -> Found:
        """Decode and detect. `room` gives the spare bytes of RAM. Raises UnreadableImageError."""
        governor = self.means.governor
        batched = governor.pace.eval_batch > 1 and self.need(photo).held_bytes <= room()
        decoded = governor.survive(partial(self.decode, photo), Phase.LOADING)
        return next(self.detect([decoded], batched=batched))

    def need(self, photo: Photo) -> Need:
        spec, mosaic = self.means.model.spec, self._mosaic(photo.size)
        resize, tiles = spec.resizing, len(mosaic.windows) if mosaic else 0
        scale = needed_scale(photo.size, self.tile, resize)
        held = (1 + _UPLOAD_COPIES) * _canvas_bytes(photo.size, resize)
        held += (tiles + 1) * detections_bytes(spec)
        if tiles:  # One batch is cut while another runs.
            batch = min(tiles, self.means.governor.pace.eval_batch)
            tile_bytes = _canvas_bytes(tile_size(photo.size, self.tile), resize)
            held += (2 + _UPLOAD_COPIES) * batch * tile_bytes
            held += photo.held_bytes(scale)
        return Need(tiles + 1, held, photo.decoding_bytes(scale))

    def decode(self, photo: Photo) -> Decoded:
        """Raises UnreadableImageError."""
        resize, size = self.means.model.spec.resizing, photo.size
        pixels = photo.decoded(needed_scale(size, self.tile, resize))
        whole, is_tiled = _sample(pixels, (0, 0, *size), resize), tile_size(size, self.tile) != size
        return Decoded(size, whole, pixels if is_tiled else None, pixels.has_more_frames)

    def detect(self, images: Sequence[Decoded], *, batched: bool = True) -> Iterator[Found]:
        """In order. Unless `batched`, tiles are cut and held one at a time."""
        wholes = self._predict([image.whole for image in images])
        for image in images:
            mosaic, capped = self._mosaic(image.size), False
            if mosaic:
                assert image.pixels
                capped = self._fill(mosaic, image.pixels, batched)
                image.pixels = None
            whole = next(wholes)
            yield Found(whole, mosaic, capped or self._is_capped(whole), image.has_more_frames)

    def objects(self, found: Found) -> SoftDetections:
        if not found.mosaic:
            return found.whole.select(np.flatnonzero(found.whole.scores >= self.least))
        found.mosaic.add_overview(found.whole)
        return found.mosaic.merged()

    def _fill(self, mosaic: Mosaic, pixels: Pixels, batched: bool) -> bool:
        """Returns whether a tile reached the limit on detections."""
        governor, resize = self.means.governor, self.means.model.spec.resizing
        size, done, capped = governor.pace.eval_batch if batched else 1, 0, False
        for samples in _tile_batches(pixels, mosaic.windows, resize, size):
            for found in self._predict(samples):
                mosaic.add(found)
                capped |= self._is_capped(found)
            done += len(samples)
            governor.review(Phase.EVALUATION)
            self.progress(f"tile {done:,}/{len(mosaic.windows):,}")
        return capped

    def _predict(self, samples: Sequence[Sample]) -> Iterator[SoftDetections]:
        return predict_each(self.means.model, self.means.governor, self.means.stop, samples)

    def _mosaic(self, size: tuple[int, int]) -> Mosaic | None:
        return Mosaic(size, self.tile, self.least) if self.tile and max(size) > self.tile else None

    def _is_capped(self, found: SoftDetections) -> bool:
        return bool((found.scores >= self.least).sum() >= self.means.model.spec.max_dets)


def _tile_batches(
    pixels: Pixels, windows: list[Window], resize: Resize, size: int
) -> Iterator[list[Sample]]:
    """Where a batch has several tiles, a thread cuts the next while the caller runs this one."""

    def cut(start: int) -> list[Sample]:
        return [_sample(pixels, window, resize) for window in windows[start : start + size]]

    starts = range(0, len(windows), size)
    if size == 1:
        yield from map(cut, starts)
        return
    with ThreadPoolExecutor(1, "steadydet-tiles") as cutter:
        upcoming = cutter.submit(cut, 0)
        for start in starts:
            samples = upcoming.result()
            upcoming = cutter.submit(cut, start + size)
            yield samples


def _sample(pixels: Pixels, window: Window, resize: Resize) -> Sample:
    width, height = window[2] - window[0], window[3] - window[1]
    fitted = resize.fitted(width, height)
    job = Job(0, Path(), 1, Warp((0, 0, width, height), *fitted))
    return Sample(job, np.asarray(pixels.view(window, fitted)), None)


def _canvas_bytes(size: tuple[int, int], resize: Resize) -> int:
    width, height = resize.canvas([resize.fitted(*size)])
    return 3 * width * height
