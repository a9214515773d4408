"""Plan batches from the stored sizes alone. A batch is a pure function of (seed, step)."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from steadydet.core.geometry.instances import Ints, to_xyxy
from steadydet.core.geometry.resize import Resize
from steadydet.data.dataset import Split
from steadydet.data.loading.augment import Augmentation
from steadydet.data.loading.sample import Placement, SamplePlan
from steadydet.data.pixels.warp import Warp

_ORDER, _AUGMENT, _TURN, _SCALE = range(4)  # Separate random streams of one seed.


@dataclass(frozen=True)
class BatchPlan:
    members: list[SamplePlan]
    canvas: tuple[int, int]  # The width and height that every member is padded to.


def plain_plan(split: Split, image: int, resize: Resize) -> SamplePlan:
    """The whole image, resized, without its labels."""
    warp = Warp.whole(split.size(image), resize)
    placement = Placement(
        image, split.path(image), int(split.frames[image, 2]), warp, labelled_size=split.size(image)
    )
    return SamplePlan(warp.size, (placement,))


class TrainingBatches:
    """Each epoch shows every image. Its last batch is filled up with repeats."""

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
        self._epoch, self._order = -1, np.zeros((0, batch), np.int64)

    def plan(self, step: int) -> BatchPlan:
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._shuffle(epoch)
        rng = np.random.default_rng([self._seed, _AUGMENT, step])
        images = self._order[position].tolist()
        turns = [False] * self.batch
        if chance := self._augmentation.rotate90:
            draws = np.random.default_rng([self._seed, _TURN, step]).random(self.batch)
            turns = (draws < chance).tolist()
        settings, resize = self._augmentation.active_at(epoch, step * self.batch), self.resize
        if scales := settings.batch_scales:
            resize = resize.scaled(np.random.default_rng([self._seed, _SCALE, step]).choice(scales))
        sizes, members = [], []
        for image, turn in zip(images, turns, strict=True):
            sizes.append(resize.fitted(*self.split.size(image)[:: -1 if turn else 1]))
            members.append(self._plan_sample(image, settings, resize, turn, rng))
        return BatchPlan(members, resize.canvas(sizes))

    def _shuffle(self, epoch: int) -> Ints:
        rng = np.random.default_rng([self._seed, _ORDER, epoch])
        images = np.resize(rng.permutation(self.split.images), self.steps_per_epoch * self.batch)
        # Portrait and landscape images go in separate batches, so that they need little padding.
        portrait = self.split.frames[images, 1] > self.split.frames[images, 0]
        grouped = images[np.argsort(portrait, kind="stable")]
        return rng.permutation(grouped.reshape(-1, self.batch))

    def _plan_sample(
        self, image: int, settings: Augmentation, resize: Resize, turn: bool, rng: Generator
    ) -> SamplePlan:
        split, boxes = self.split, np.zeros((0, 4))
        if settings.cut or settings.iou_crop:
            boxes = to_xyxy(split.store.objects(image, masks=False).xywh)
        warp = settings.warp(split.size(image), boxes, resize, turn, rng)
        placement = plain_plan(split, image, resize).first._replace(
            warp=warp, colour=settings.colour(rng), objects=int(self._object_counts[image])
        )
        seed = int(rng.integers(2**63))
        return SamplePlan(
            warp.size, (placement,), settings.fill, split.store.folder, self._masks, seed
        )
