"""Plan batches from the stored sizes alone. A batch is a pure function of (seed, step)."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from steadydet.core.geometry.instances import to_xyxy
from steadydet.core.geometry.resize import Resize
from steadydet.data.dataset import Split
from steadydet.data.loading.augment import Augmentation
from steadydet.data.loading.epochs import Epochs
from steadydet.data.loading.mixing import strengthened
from steadydet.data.loading.sample import Placement, SamplePlan
from steadydet.data.loading.tiling import draw_tile, smallest_in_overview
from steadydet.data.pixels.warp import Warp

_ORDER, _AUGMENT, _TURN, _SCALE, _STRONG = range(5)  # Separate random streams of one seed.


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
    """`steps` is the run's length, near whose end strong augmentation stops."""

    def __init__(
        self,
        split: Split,
        *,
        batch: int,
        resize: Resize,
        augmentation: Augmentation,
        seed: int,
        masks: bool,
        epochs: Epochs | None = None,
        steps: float = math.inf,
    ) -> None:
        self.split, self.batch, self.resize = split, batch, resize
        self._epochs, self._steps = epochs or Epochs(split, batch), steps
        self.steps_per_epoch, self._tile = self._epochs.steps, self._epochs.tile
        self._augmentation, self._seed, self._masks = augmentation, seed, masks
        self._object_counts = split.store.objects_per_image()
        self._epoch, self._order = -1, np.zeros((0, batch), np.int64)

    def plan(self, step: int) -> BatchPlan:
        def stream(name: int) -> Generator:
            return np.random.default_rng([self._seed, name, step])

        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            order = self._epochs.order(np.random.default_rng([self._seed, _ORDER, epoch]))
            self._epoch, self._order = epoch, order
        rng, turns = stream(_AUGMENT), [False] * self.batch
        if chance := self._augmentation.rotate90:
            turns = (stream(_TURN).random(self.batch) < chance).tolist()
        settings = self._augmentation.active_at(epoch, step * self.batch, step / self._steps)
        resize, strong = self.resize, stream(_STRONG) if settings.is_strong else None
        if scales := settings.batch_scales:
            resize = resize.scaled(stream(_SCALE).choice(scales))
        sizes, members, store = [], [], self.split.store
        for image, turn in zip(self._order[position].tolist(), turns, strict=True):
            first, size = self._place(image, settings, resize, turn, rng)
            seed = int(rng.integers(2**63))
            plan = SamplePlan(
                first.warp.size, (first,), settings.fill, store.folder, self._masks, seed
            )
            if strong:
                partner = partial(self._partner, image, settings, resize, strong)
                plan = strengthened(plan, size, settings, partner, store, strong)
            sizes.append(size)
            members.append(plan)
        return BatchPlan(members, resize.canvas(sizes))

    def _partner(
        self, image: int, settings: Augmentation, resize: Resize, rng: Generator
    ) -> Placement:
        """Another image to mix with `image`, or another tile of it, which is already decoded."""
        other = image if self._tile else int(self._order.flat[rng.integers(self._order.size)])
        return self._place(other, settings, resize, False, rng)[0]

    def _place(
        self, image: int, settings: Augmentation, resize: Resize, turn: bool, rng: Generator
    ) -> tuple[Placement, tuple[int, int]]:
        """The placement, and the size that it would have with no crop or zoom."""
        split, boxes, corner = self.split, np.zeros((0, 4)), (0, 0)
        size, smallest = split.size(image), 0.0
        if settings.cut or settings.iou_crop or self._tile:
            objects = split.store.objects(image, masks=False)
            boxes = to_xyxy(objects.xywh)
        if self._tile:
            weights = self._epochs.class_repeats[objects.labels] * ~objects.crowd
            corner, size = draw_tile(
                size, self._tile, boxes, weights, settings.tile_background, rng
            )
            smallest = smallest_in_overview(size) if max(size) > self._tile else 0.0
            boxes = boxes[objects.xywh[:, 2:].max(axis=1) >= smallest] - np.tile(corner, 2)
            boxes = boxes[((boxes[:, 2:] > 0) & (boxes[:, :2] < size)).all(axis=1)]
        placement = plain_plan(split, image, resize).first._replace(
            warp=settings.warp(size, boxes, resize, turn, rng).shifted(*corner),
            colour=settings.colour(rng),
            objects=len(boxes) if self._tile else int(self._object_counts[image]),
            smallest=smallest,
            is_tile=bool(self._tile),
        )
        return placement, resize.fitted(*size[:: -1 if turn else 1])
