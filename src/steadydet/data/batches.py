"""Plan batches from the stored sizes alone. A batch is a pure function of (seed, step)."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from steadydet.core.instances import Ints
from steadydet.core.sizes import round_up
from steadydet.data.colour import Colour
from steadydet.data.dataset import Split
from steadydet.data.sample import Job
from steadydet.data.warp import Warp, fit_size

STRIDE = 32
BUCKET = 64
_ORDER, _AUGMENT = 0, 1  # Separate random streams of one seed.


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """See `AugmentConfig`. The defaults here change nothing."""

    flip: float = 0.0
    vertical_flip: float = 0.0
    scale: tuple[float, float] = (1.0, 1.0)
    crop: float = 1.0
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0


@dataclass(frozen=True)
class BatchPlan:
    jobs: list[Job]
    canvas: tuple[int, int]  # The width and height that every member is padded to.


def canvas_side(length: int, size: tuple[int, int]) -> int:
    """The next of a few lengths: each shape costs allocator and kernel-cache memory."""
    exact = [round_up(side, STRIDE) for side in size if side >= length - STRIDE]
    return min([round_up(length, BUCKET), *(side for side in exact if side >= length)])


def canvas_for(sizes: list[tuple[int, int]], size: tuple[int, int]) -> tuple[int, int]:
    widths, heights = zip(*sizes, strict=True)
    return canvas_side(max(widths), size), canvas_side(max(heights), size)


def plain_job(split: Split, image: int, size: tuple[int, int]) -> Job:
    """The whole image, resized, without its labels."""
    width, height = split.size(image)
    warp = Warp((0, 0, width, height), *fit_size(width, height, size))
    return Job(image, split.path(image), int(split.frames[image, 2]), warp)


class TrainingBatches:
    """Each epoch shows every image; its last batch is filled up with repeats."""

    def __init__(
        self,
        split: Split,
        *,
        batch: int,
        size: tuple[int, int],
        augmentation: Augmentation,
        seed: int,
        masks: bool,
    ) -> None:
        self.split, self.batch, self.size = split, batch, size
        self.steps_per_epoch = math.ceil(len(split) / batch)
        self._augmentation, self._seed, self._masks = augmentation, seed, masks
        self._object_counts = split.store.objects_per_image()
        self._epoch, self._members = -1, np.zeros((0, batch), np.int64)

    def plan(self, step: int) -> BatchPlan:
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._members = epoch, self._shuffle(epoch)
        rng = np.random.default_rng([self._seed, _AUGMENT, step])
        plain = [self.labelled_job(image) for image in self._members[position].tolist()]
        canvas = canvas_for([(job.warp.width, job.warp.height) for job in plain], self.size)
        return BatchPlan([self._augment(job, rng) for job in plain], canvas)

    def jobs(self, first_step: int, end_step: int, part: slice = slice(None)) -> Iterator[Job]:
        """`part` picks one rank's members of each batch."""
        for step in range(first_step, end_step):
            yield from self.plan(step).jobs[part]

    def labelled_job(self, image: int) -> Job:
        return plain_job(self.split, image, self.size)._replace(
            store=self.split.store.folder,
            masks=self._masks,
            objects=int(self._object_counts[image]),
        )

    def _shuffle(self, epoch: int) -> Ints:
        rng = np.random.default_rng([self._seed, _ORDER, epoch])
        images = np.resize(rng.permutation(self.split.images), self.steps_per_epoch * self.batch)
        # Portrait and landscape images go in separate batches, so that little is padding.
        portrait = self.split.frames[images, 1] > self.split.frames[images, 0]
        grouped = images[np.argsort(portrait, kind="stable")]
        return rng.permutation(grouped.reshape(-1, self.batch))

    def _augment(self, job: Job, rng: np.random.Generator) -> Job:
        settings = self._augmentation
        source = np.array(job.warp.window[2:], np.float64)
        nominal = np.array([job.warp.width, job.warp.height])
        zoomed = nominal * np.exp(rng.uniform(*np.log(settings.scale)))
        # Zooming in crops rather than grows, so the canvas depends on the stored sizes alone.
        output = np.minimum(zoomed * rng.uniform(settings.crop, 1, 2), nominal).round().clip(1)
        extent = np.minimum(output / zoomed, 1) * source
        x, y = rng.random(2) * (source - extent)
        flip_x, flip_y = rng.random(2) < (settings.flip, settings.vertical_flip)
        window = (float(x), float(y), float(x + extent[0]), float(y + extent[1]))
        warp = Warp(window, int(output[0]), int(output[1]), bool(flip_x), bool(flip_y))
        ranges = (settings.brightness, settings.contrast, settings.saturation, settings.hue)
        colour = Colour(*(rng.uniform(-1, 1, 4) * ranges).tolist())
        return job._replace(warp=warp, colour=colour, seed=int(rng.integers(2**63)))
