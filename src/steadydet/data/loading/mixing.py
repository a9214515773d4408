"""Draw a sample's strong augmentation: mosaic, mixup, copy-paste, rotation and blur."""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
from numpy.random import Generator

from steadydet.core.geometry.instances import to_xyxy
from steadydet.data.loading.augment import Augmentation
from steadydet.data.loading.sample import Placement, SamplePlan
from steadydet.data.store import Store

_MOSAIC_CENTRE = (0.3, 0.7)  # As shares of each side.
_MIXUP_BETA = 32  # Keeps both pictures near half opacity, as in YOLO.
Pair = tuple[int, int]


def strengthened(
    plan: SamplePlan,
    room: Pair,
    settings: Augmentation,
    partner: Callable[[], Placement],
    store: Store,
    rng: Generator,
) -> SamplePlan:
    """The sample stays within `room`. Each call of `partner` draws another image."""
    size, placements = plan.size, [plan.first]
    if rng.random() < settings.mosaic:
        four = [plan.first, partner(), partner(), partner()]
        size, placements = room, list(_mosaic(four, room, settings.mosaic_scale, rng))
    if rng.random() < settings.mixup:
        opacity = rng.beta(_MIXUP_BETA, _MIXUP_BETA)
        placements.append(_somewhere(partner(), size, rng)._replace(opacity=opacity))
    if rng.random() < settings.copy_paste:
        donor = _somewhere(partner(), size, rng)
        if rows := _whole_objects(donor, store, settings.pasted_objects, rng):
            placements.append(donor._replace(cut_outs=rows, objects=len(rows)))
    degrees = rng.uniform(-1, 1) * settings.rotate_degrees * (rng.random() < settings.rotate)
    blur = rng.uniform(*settings.blur_sigma) * (rng.random() < settings.blur)
    return plan._replace(size=size, placements=tuple(placements), degrees=degrees, blur=blur)


def _mosaic(
    four: list[Placement], size: Pair, scales: tuple[float, float], rng: Generator
) -> Iterator[Placement]:
    """The four images meet at one point, and are cut off at the sample's edges."""
    centre = (rng.uniform(*_MOSAIC_CENTRE, 2) * size).astype(int)
    quadrants = rng.permutation(list(product((False, True), repeat=2)))
    for placement, is_after in zip(four, quadrants, strict=True):
        width, height = np.where(is_after, size - centre, centre).tolist()
        warp = placement.warp.shrunk(rng.uniform(*scales), (width, height), rng.random(2))
        x, y = np.where(is_after, centre, centre - warp.size).tolist()
        if width and height:
            yield placement._replace(warp=warp, corner=(x, y))


def _somewhere(placement: Placement, size: Pair, rng: Generator) -> Placement:
    warp = placement.warp.shrunk(1, size, rng.random(2))
    x, y = rng.integers(np.subtract(size, warp.size), endpoint=True).tolist()
    return placement._replace(warp=warp, corner=(x, y))


def _whole_objects(donor: Placement, store: Store, most: int, rng: Generator) -> tuple[int, ...]:
    """Some of the objects that the donor's window does not cut."""
    objects = store.objects(donor.image, masks=False)
    xyxy = to_xyxy(objects.xywh)
    is_whole = (np.abs(donor.warp.clip(xyxy) - xyxy) < 1).all(axis=1) & ~objects.crowd
    rows = rng.permutation(np.flatnonzero(is_whole))[: rng.integers(1, most, endpoint=True)]
    return tuple(rows.tolist())
