"""Compare the class count in an RT-DETR config with the classes in the data."""

from collections.abc import Sequence

from steadydet.config.schema import DetrConfig
from steadydet.core.classes import Category
from steadydet.core.coco_classes import COCO_CLASSES
from steadydet.core.errors import plural
from steadydet.core.reporter import Reporter


def report_class_count(
    settings: DetrConfig, classes: Sequence[Category], source: object, reporter: Reporter
) -> None:
    """A mismatch only gets a note: we use the data's classes, where RT-DETR's code would fail."""
    if (stated := settings.num_classes) is None:
        return
    ids = [category.id for category in classes]
    needed = max((number for number in ids if isinstance(number, int)), default=len(ids) - 1) + 1
    if settings.class_ids == "coco":
        fits = stated == len(COCO_CLASSES) and set(classes) <= set(COCO_CLASSES)
        fits |= set(ids) == {category.id for category in COCO_CLASSES[:stated]}
    else:
        fits = stated == needed
    if not fits:
        remap = " with remap_mscoco_category" * (settings.class_ids == "coco")
        reporter.note(
            f"The config has num_classes: {stated}{remap}, but {source} has "
            f"{plural(len(classes), 'class')}, with ids up to {needed - 1}. The model gets the "
            f"data's classes. To make the config agree, write num_classes: {needed} and "
            "remap_mscoco_category: False."
        )
