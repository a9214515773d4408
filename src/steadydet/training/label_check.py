"""Refuse or warn of labels that the chosen model and size cannot learn from."""

import numpy as np

from steadydet.core.errors import InputError, brief, plural
from steadydet.core.geometry.resize import Resize
from steadydet.core.reporter import Reporter
from steadydet.data.dataset import Split
from steadydet.data.loading.epochs import Epochs
from steadydet.families.family import ModelName
from steadydet.families.table import FAMILIES

_IMAGES_AT_ONCE = 256


def check_labels(training: Split, name: ModelName, reporter: Reporter) -> None:
    store, source = training.store, training.source
    crowd_fix = (
        "If they are single objects, as CVAT's brush masks are, --set crowds_are_objects=true."
    )
    if not training.object_counts().any():
        raise InputError(
            f"{source}: the training images have no objects, so nothing can be learned."
        )
    if store.crowd_count == store.object_count:
        raise InputError(f"{source}: every object is marked as a crowd. {crowd_fix}")
    if store.crowd_count:
        crowds = plural(store.crowd_count, "crowd")
        reporter.note(
            f"{source}: {crowds} will count as neither object nor background. {crowd_fix}"
        )
    if name.family.masks and not store.mask_count:
        relatives = (family for family in name.family.starts_from if not FAMILIES[family].masks)
        boxes_only = name.text.replace(name.family.name, next(relatives, "faster-rcnn"), 1)
        raise InputError(
            f"{source} has no masks, which {name.text} needs. Use --model {boxes_only}."
        )
    if name.family.masks and (maskless := store.object_count - store.mask_count):
        reporter.note(f"{source}: objects with no mask ({maskless:,}) train the boxes only.")


def report_sampling(epochs: Epochs, resize: Resize, reporter: Reporter) -> None:
    if tile := epochs.tile:
        zoom = resize.fitted(tile, tile)[0] / tile
        detail = "full resolution" if zoom == 1 else f"{zoom:.2g} times their resolution"
        reporter.note(
            f"Training on tiles of {tile:,} pixels, at {detail}. `eval` and `predict` tile alike."
        )
    if epochs.balance:
        rarest = int(epochs.class_repeats.argmax())
        reporter.note(
            f"--balance shows an image up to {epochs.class_repeats[rarest]:.1f} times as often as "
            f"another, most for {brief(str(epochs.split.store.classes[rarest]))}. An epoch has "
            f"{plural(epochs.steps, 'step')}."
        )


def report_tiny_objects(
    training: Split, resize: Resize, tile: int | None, reporter: Reporter
) -> None:
    store, tiny = training.store, np.zeros(len(training.store), np.int64)
    seen = training.frames[:, :2].clip(max=tile) if tile else training.frames[:, :2]
    sizes, kinds = np.unique(seen, axis=0, return_inverse=True)
    scales = np.array([resize.fitted(*size) for size in sizes.tolist()]) / sizes
    counts = store.objects_per_image()
    for first in range(0, len(store), _IMAGES_AT_ONCE):
        end = min(first + _IMAGES_AT_ONCE, len(store))
        images = np.arange(first, end).repeat(counts[first:end])
        sides = store.box_sides(first, end)
        # A box with no size at all is reported when the labels are read.
        shrinks = ((sides * scales[kinds.ravel()[images]]).min(axis=1) < 1) & (
            sides.min(axis=1) > 0
        )
        np.add.at(tiny, images[shrinks], 1)
    if count := int(tiny[training.images].sum()):
        example = store.image_name(training.images[tiny[training.images].argmax()])
        reporter.note(
            f"Warning: at size {resize.size[0]},{resize.size[1]}, {count:,} of the "
            f"{counts[training.images].sum():,} training objects are under a pixel wide or high "
            f"(most in {example}), so the model can hardly learn them. Raise --size."
        )
