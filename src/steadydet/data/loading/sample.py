"""Turn a plan into a sample: resized pixels, moved boxes, and a small mask for each box."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from steadydet.data.loading.targets import (
    MASK_GRID,
    Targets,
    joined,
    occluded,
    rotated,
    warp_objects,
)
from steadydet.data.pixels.colour import Colour
from steadydet.data.pixels.decode import LoadedImage, UnreadableImageError, decode
from steadydet.data.pixels.embedded import ImageFile
from steadydet.data.pixels.pointwise import decode_pointwise
from steadydet.data.pixels.warp import Warp
from steadydet.data.store import shared_store

NO_ROOM = "no memory to load it"
_HALF_OPAQUE = 127
_BYTES_PER_BOX = 32


class Placement(NamedTuple):
    """One source image, and where it goes in a sample."""

    image: int  # The image's row in the store.
    path: ImageFile
    orientation: int
    warp: Warp
    colour: Colour = Colour()
    corner: tuple[int, int] = (0, 0)  # Where the top left of the warp's output goes.
    objects: int = 0
    labelled_size: tuple[int, int] | None = None  # An image of another size has been replaced.
    opacity: float = 1.0
    cut_outs: tuple[int, ...] = ()  # If any objects are listed, only they are pasted.
    smallest: float = 0.0  # Objects whose longer side is shorter, in the source, are ignored.
    is_tile: bool = False  # If so, the sample's other placements are of the same image.

    def as_floats(self) -> NDArray[np.float32]:
        size = self.labelled_size
        return decode_pointwise(self.path, self.orientation, self.warp, size, exact=True)


class SamplePlan(NamedTuple):
    """All that a worker needs to make one sample. Every random choice has been made."""

    size: tuple[int, int]
    placements: tuple[Placement, ...]
    fill: tuple[int, int, int] = (0, 0, 0)  # The colour of pixels that no image covers.
    store: Path | None = None  # Labels are loaded only when this is set.
    masks: bool = False
    seed: int = 0  # For the random choices that the model makes on this sample.
    degrees: float = 0.0  # The finished sample is turned anticlockwise by this angle.
    blur: float = 0.0  # The standard deviation of a Gaussian blur, in the sample's pixels.

    @property
    def first(self) -> Placement:
        """The placement whose image names the sample in results and messages."""
        return self.placements[0]

    @property
    def has_float_pixels(self) -> bool:
        """Whether this is for one of TensorFlow's networks to detect in."""
        return self.store is None and any(each.warp.is_pointwise for each in self.placements)

    @property
    def nbytes(self) -> int:
        objects = sum(placement.objects for placement in self.placements)
        return sample_bytes(self.size[0] * self.size[1], objects, self.masks, self.has_float_pixels)


class Sample(NamedTuple):
    plan: SamplePlan
    pixels: NDArray[np.uint8] | NDArray[np.float32]  # [height, width, 3]
    targets: Targets | None
    fault: str | None = None  # Why decoding failed. Such a sample has no pixels.

    @property
    def object_count(self) -> int:
        return len(self.targets.labels) if self.targets else 0


def sample_bytes(pixels: int, objects: int, masks: bool, floats: bool = False) -> int:
    """An upper bound on the size of a finished sample."""
    return (12 if floats else 3) * pixels + objects * (_BYTES_PER_BOX + masks * MASK_GRID**2)


def failed_sample(plan: SamplePlan, fault: str) -> Sample:
    return Sample(plan, np.zeros((0, 0, 3), np.uint8), None, fault)


def load_if_room(plans: Sequence[SamplePlan]) -> list[Sample]:
    """Running out of memory gives the fault NO_ROOM, so that the caller can make room and retry."""
    try:
        source = _Source()
        return [_load(plan, source) for plan in plans]
    except MemoryError:
        return [failed_sample(plan, NO_ROOM) for plan in plans]


def load_sample(plan: SamplePlan) -> Sample:
    return _load(plan, _Source())


class _Source:
    """Gives placements their pixels. The tiles of one image share its decoding."""

    def __init__(self) -> None:
        self._tiled: LoadedImage | None = None
        self.latest: Placement | None = None  # The one to blame if decoding fails.

    def pixels(self, placement: Placement, warp: Warp) -> Image.Image:
        self.latest = placement
        path, orientation, size = placement.path, placement.orientation, placement.labelled_size
        if warp.is_pointwise:
            pixels = decode_pointwise(path, orientation, warp, size, exact=False)
            return placement.colour.apply(Image.fromarray(pixels.round().astype(np.uint8)))
        if not placement.is_tile:
            return decode(path, orientation, warp, placement.colour, size)
        self._tiled = self._tiled or LoadedImage.of(path, orientation, 1, size)
        return self._tiled.warped(warp, placement.colour)


def _load(plan: SamplePlan, source: _Source) -> Sample:
    try:
        if plan.has_float_pixels:
            return Sample(plan, plan.first.as_floats(), None)
        image, targets = _composed(plan, source)
    except UnreadableImageError as error:
        return failed_sample(plan._replace(placements=(source.latest or plan.first,)), str(error))
    if plan.degrees:
        image = image.rotate(plan.degrees, Image.Resampling.BILINEAR, fillcolor=plan.fill)
        targets = targets and rotated(targets, plan.degrees, plan.size)
    if plan.blur:
        image = image.filter(ImageFilter.GaussianBlur(plan.blur))
    return Sample(plan, np.asarray(image), targets)


def _composed(plan: SamplePlan, source: _Source) -> tuple[Image.Image, Targets | None]:
    first, *others = plan.placements
    if not others and first.warp.size == plan.size and first.warp.image_box is None:
        image = source.pixels(first, first.warp)
        return image, _targets(first, plan.store, plan.masks) if plan.store else None
    # A zoom-out pastes the shrunken image here, so its enlarged surround is never allocated.
    canvas, parts = Image.new("RGB", plan.size, plan.fill), list[Targets]()
    for placement in plan.placements:
        warp, (x, y) = placement.warp.covered_part()
        if min(warp.size) <= 0:
            parts += [_targets(placement, plan.store, plan.masks)] if plan.store else []
            continue
        x, y = placement.corner[0] + x, placement.corner[1] + y
        opacity = Image.new("L", warp.size, round(255 * placement.opacity))
        if plan.store and placement.cut_outs:
            pasted = _targets(placement, plan.store, masks=True)
            covered = _silhouettes(pasted, plan.size)
            opacity = covered.crop((x, y, x + warp.width, y + warp.height))
            pasted = pasted if plan.masks else pasted._replace(masks=pasted.masks[:, :0, :0])
            parts = [occluded(joined(parts), np.asarray(covered) > _HALF_OPAQUE), pasted]
        elif plan.store:
            parts.append(_targets(placement, plan.store, plan.masks))
        canvas.paste(source.pixels(placement, warp), (x, y), opacity)
    return canvas, joined(parts) if parts else None


def _targets(placement: Placement, store: Path, masks: bool) -> Targets:
    objects = shared_store(store).objects(placement.image, masks=masks, only=placement.cut_outs)
    if placement.smallest:
        is_small = objects.xywh[:, 2:].max(axis=1) < placement.smallest
        objects = replace(objects, crowd=objects.crowd | is_small)
    return warp_objects(objects, placement.warp, MASK_GRID if masks else 0, placement.corner)


def _silhouettes(targets: Targets, size: tuple[int, int]) -> Image.Image:
    """White where the objects are. One with no mask fills its box."""
    covered = Image.new("L", size)
    for row, (x0, y0, x1, y1) in enumerate(targets.xyxy.round().astype(int).tolist()):
        if x1 > x0 and y1 > y0:
            shape = Image.fromarray(targets.shape(row)).convert("L")
            covered.paste(
                255, (x0, y0), shape.resize((x1 - x0, y1 - y0), Image.Resampling.BILINEAR)
            )
    return covered
