"""Run a model on photos, whole or in tiles, in each photo's own pixels."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steadydet.core.geometry.instances import Flags, Floats
from steadydet.core.geometry.paste import SoftDetections
from steadydet.core.geometry.resize import Resize
from steadydet.core.geometry.tiles import Tiling
from steadydet.data.loading.sample import Placement, Sample, SamplePlan, sample_bytes
from steadydet.data.pixels.photo import Photo, Pixels
from steadydet.data.pixels.warp import Warp
from steadydet.inference.batching import EvaluationContext, predict_each
from steadydet.runtime.forecast import detections_bytes
from steadydet.runtime.governor import Phase

Window = tuple[int, int, int, int]
_UPLOAD_COPIES = 2  # One pinned buffer, which torch may round up twofold.


@dataclass
class Decoded:
    size: tuple[int, int]
    whole: Sample
    pixels: Pixels | None  # Kept only until the tiles have been cut.
    has_more_frames: bool


class ViewDetections(NamedTuple):
    """A photo's detections in its whole view and in its tiles, before they are merged."""

    whole: SoftDetections
    tiling: Tiling | None
    capped: bool  # Some view reached `max_dets`, so objects may be missing.
    has_more_frames: bool


class Need(NamedTuple):
    """The work and memory that a photo takes when it is batched with others."""

    views: int
    held_bytes: int  # The photo's pixels, their copies for the device, and its detections.
    decoding_bytes: int


def tile_size(size: tuple[int, int], tile: int | None) -> tuple[int, int]:
    return (min(size[0], tile), min(size[1], tile)) if tile else size


def needed_scale(size: tuple[int, int], tile: int | None, resize: Resize) -> float:
    """The share of an image's detail that the model gets to see."""
    return 1.0 if resize.is_pointwise else max(Warp.whole(tile_size(size, tile), resize).scale)


def view_canvas(size: tuple[int, int], tile: int | None, resize: Resize) -> tuple[int, int]:
    """The padded size at which the model sees one tile, or the whole image without `tile`."""
    return resize.canvas([resize.fitted(*tile_size(size, tile))])


@dataclass(frozen=True)
class Finder:
    """Call `decode`, `detect`, then `objects`. Only `detect` must run on the model's thread."""

    context: EvaluationContext
    tile: int | None
    threshold: float | Floats  # Lower scores are dropped. An array has one for each class.
    progress: Callable[[str], None]

    def find(self, photo: Photo) -> ViewDetections:
        """Decode one photo and detect in it. Raises UnreadableImageError."""
        governor, spare_ram = self.context.governor, self.context.spare_ram
        batched = governor.pace.eval_batch > 1 and self.need(photo).held_bytes <= spare_ram()
        decoded = governor.survive(partial(self.decode, photo), Phase.LOADING)
        return next(self.detect([decoded], batched=batched))

    def need(self, photo: Photo) -> Need:
        spec, tiling = self.context.model.spec, self._tiling(photo.size)
        resize, tiles = spec.resizing, len(tiling.windows) if tiling else 0
        scale = needed_scale(photo.size, self.tile, resize)
        pixel_bytes = sample_bytes(1, 0, masks=False, floats=resize.is_pointwise)
        held = (1 + _UPLOAD_COPIES) * pixel_bytes * math.prod(view_canvas(photo.size, None, resize))
        held += (tiles + 1) * detections_bytes(spec)
        if tiles:  # One batch is cut while another runs.
            batch = min(tiles, self.context.governor.pace.eval_batch)
            tile_bytes = pixel_bytes * math.prod(view_canvas(photo.size, self.tile, resize))
            held += (2 + _UPLOAD_COPIES) * batch * tile_bytes
            held += photo.held_bytes(scale)
        return Need(tiles + 1, held, photo.decoding_bytes(scale))

    def decode(self, photo: Photo) -> Decoded:
        """Raises UnreadableImageError."""
        resize, size = self.context.model.spec.resizing, photo.size
        pixels = photo.decoded(needed_scale(size, self.tile, resize))
        whole, is_tiled = _sample(pixels, (0, 0, *size), resize), tile_size(size, self.tile) != size
        return Decoded(size, whole, pixels if is_tiled else None, pixels.has_more_frames)

    def detect(
        self, images: Sequence[Decoded], *, batched: bool = True
    ) -> Iterator[ViewDetections]:
        """Yields in the images' order. Unless `batched`, tiles are cut and held one at a time."""
        wholes = predict_each(self.context, [image.whole for image in images])
        for image in images:
            tiling, capped = self._tiling(image.size), False
            if tiling:
                assert image.pixels
                capped = self._fill(tiling, image.pixels, batched)
                image.pixels = None
            whole = next(wholes)
            yield ViewDetections(
                whole, tiling, capped or self._is_capped(whole), image.has_more_frames
            )

    def objects(self, views: ViewDetections) -> SoftDetections:
        found = views.whole
        if views.tiling:
            views.tiling.add_overview(found)
            found = views.tiling.merged()
        return found.select(np.flatnonzero(self._is_kept(found)))

    def _fill(self, tiling: Tiling, pixels: Pixels, batched: bool) -> bool:
        """Add each tile's detections to `tiling`. Returns whether a tile reached `max_dets`."""
        governor, resize = self.context.governor, self.context.model.spec.resizing
        size, done, capped = governor.pace.eval_batch if batched else 1, 0, False
        for samples in _tile_batches(pixels, tiling.windows, resize, size):
            for detections in predict_each(self.context, samples):
                tiling.add(detections)
                capped |= self._is_capped(detections)
            done += len(samples)
            governor.review(Phase.EVALUATION)
            self.progress(f"tile {done:,}/{len(tiling.windows):,}")
        return capped

    def _tiling(self, size: tuple[int, int]) -> Tiling | None:
        tile, lowest = self.tile, float(np.min(self.threshold))
        return Tiling(size, tile, lowest) if tile and max(size) > tile else None

    def _is_capped(self, detections: SoftDetections) -> bool:
        return bool(self._is_kept(detections).sum() >= self.context.model.spec.max_dets)

    def _is_kept(self, detections: SoftDetections) -> Flags:
        if isinstance(self.threshold, np.ndarray):
            return detections.scores >= self.threshold[detections.labels]
        return detections.scores >= self.threshold


def _tile_batches(
    pixels: Pixels, windows: list[Window], resize: Resize, size: int
) -> Iterator[list[Sample]]:
    """If batches have several tiles, a thread cuts the next batch while the caller runs one."""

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
    warp = Warp.whole((window[2] - window[0], window[3] - window[1]), resize)
    plan = SamplePlan(warp.size, (Placement(0, Path(), 1, warp),))
    view = pixels.float_view if warp.is_pointwise else pixels.view
    return Sample(plan, np.asarray(view(window, warp.size)), None)
