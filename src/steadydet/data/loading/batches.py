"""Plan batches from the stored sizes alone. A batch is a pure function of (seed, step)."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from steadydet.core.geometry.instances import Ints, to_xyxy
from steadydet.core.geometry.resize import Resize
from steadydet.data.dataset import Split
from steadydet.data.loading.augment import Augmentation
from steadydet.data.loading.sample import Job
from steadydet.data.pixels.warp import Warp

_ORDER, _AUGMENT, _TURN, _SCALE = range(4)  # Separate random streams of one seed.


@dataclass(frozen=True)
class BatchPlan:
    jobs: list[Job]
    canvas: tuple[int, int]  # The width and height that every member is padded to.


def plain_job(split: Split, image: int, resize: Resize) -> Job:
    """The whole image, resized, without its labels."""
    width, height = split.size(image)
    warp = Warp((0, 0, width, height), *resize.fitted(width, height))
    return Job(image, split.path(image), int(split.frames[image, 2]), warp)


class TrainingBatches:
    """Each epoch shows every image; its last batch is filled up with repeats."""

    def __init__(
        self,
        split: Split,
        *,
        batch: int,
        resize: Resize,
        augmentation: Augmentation,
        seed: int,
        masks: bool,
    ) -> None:
        self.split, self.batch, self.resize = split, batch, resize
        self.steps_per_epoch = math.ceil(len(split) / batch)
        self._augmentation, self._seed, self._masks = augmentation, seed, masks
        self._object_counts = split.store.objects_per_image()
        self._epoch, self._members = -1, np.zeros((0, batch), np.int64)

    def plan(self, step: int) -> BatchPlan:
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._members = epoch, self._shuffle(epoch)
        rng = np.random.default_rng([self._seed, _AUGMENT, step])
        members = self._members[position].tolist()
        turns = [False] * self.batch
        if chance := self._augmentation.rotate90:
            draws = np.random.default_rng([self._seed, _TURN, step]).random(self.batch)
            turns = (draws < chance).tolist()
        settings, resize = self._augmentation.at(epoch, step * self.batch), self.resize
        if scales := settings.batch_scales:
            resize = resize.scaled(np.random.default_rng([self._seed, _SCALE, step]).choice(scales))
        sizes, jobs = [], []
        for image, turn in zip(members, turns, strict=True):
            sizes.append(resize.fitted(*self.split.size(image)[:: -1 if turn else 1]))
            jobs.append(self._augment(self.labelled_job(image), settings, resize, turn, rng))
        return BatchPlan(jobs, resize.canvas(sizes))

    def jobs(self, first_step: int, end_step: int, part: slice = slice(None)) -> Iterator[Job]:
        """`part` picks one rank's members of each batch."""
        for step in range(first_step, end_step):
            yield from self.plan(step).jobs[part]

    def labelled_job(self, image: int) -> Job:
        return plain_job(self.split, image, self.resize)._replace(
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

    def _augment(
        self, job: Job, settings: Augmentation, resize: Resize, turn: bool, rng: np.random.Generator
    ) -> Job:
        boxes = np.zeros((0, 4))
        if settings.cut or settings.iou_crop:
            boxes = to_xyxy(self.split.store.objects(job.image, masks=False).xywh)
        warp = settings.warp(self.split.size(job.image), boxes, resize, turn, rng)
        return job._replace(warp=warp, colour=settings.colour(rng), seed=int(rng.integers(2**63)))
