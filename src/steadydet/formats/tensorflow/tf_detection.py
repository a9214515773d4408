"""The TF Object Detection API's features. A fault raises ValueError, with its cause and fix."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from steadydet.core.errors import brief, plural
from steadydet.core.geometry.masks import MAX_PIXELS, Box
from steadydet.formats.tensorflow.tf_example import BYTES, FLOATS, Example, Span

_Value = TypeVar("_Value")
_OBJECT = "image/object/"
_SIDES = [f"{_OBJECT}bbox/{side}" for side in ("xmin", "ymin", "xmax", "ymax")]
_PIXELS_ABOVE = 2.0  # A normalised box may pass 1 slightly. Beyond this, it is in pixels.
_IGNORED = {
    f"{_OBJECT}keypoint/": "keypoints are ignored",
    f"{_OBJECT}densepose/": "DensePose labels are ignored",
    f"{_OBJECT}class/multiclass_scores": "multiclass scores are ignored",
    "image/additional_channels/": "additional channels are ignored",
    "image/neg_category_ids": "lists of absent classes are ignored",
    "image/not_exhaustive_category_ids": "lists of partly labelled classes are ignored",
}


class ClassTag(NamedTuple):
    """How a record names an object's class. At least one of the two is given."""

    text: str | None
    label: int | None


class TaggedBox(NamedTuple):
    tag: ClassTag
    xyxy: Box  # As shares of the image's width and height.
    area: float  # 0 where the record does not say.
    crowd: bool
    difficult: bool


class Labels(NamedTuple):
    filename: str
    source_id: str
    image: Span | None
    declared_size: tuple[int, int] | None  # Width, height.
    has_box_lists: bool
    has_masks: bool
    boxes: list[TaggedBox]
    notes: list[str]  # Kinds of problem that do not stop a run.


class StoredMasks(NamedTuple):
    numerical: bool
    spans: list[Span]  # For each object, a PNG (empty if it has none) or a bitmap of floats.
    size: tuple[int, int]  # A numerical mask's width and height.


def read_labels(example: Example) -> Labels:
    keys = example.keys
    has_box_lists = any(side in keys for side in _SIDES)
    if not (has_box_lists or "image/encoded" in keys or "image/filename" in keys):
        raise ValueError(
            f"it has neither image/encoded nor {_SIDES[0]}; its features are {brief(keys, 200)}. "
            "Name records made for the TF Object Detection API."
        )
    used = [key for key in keys if key.startswith(tuple(_IGNORED)) and example.has_values(key)]
    notes = [note for start, note in _IGNORED.items() if any(k.startswith(start) for k in used)]
    for key in (f"{_OBJECT}weight", f"{_OBJECT}mask/weight"):
        if any(weight != 1 for weight in example.numbers(key)):
            notes.append(f"values of {key} other than 1 are ignored, so every object counts fully")
    return Labels(
        filename=_first_text(example, "image/filename"),
        source_id=_first_text(example, "image/source_id"),
        image=_image(example),
        declared_size=_declared_size(example),
        has_box_lists=has_box_lists,
        has_masks=f"{_OBJECT}mask" in keys and example.has_values(f"{_OBJECT}mask"),
        boxes=_boxes(example),
        notes=notes,
    )


def locate_masks(example: Example, labels: Labels, image_size: tuple[int, int]) -> StoredMasks:
    key, count = f"{_OBJECT}mask", len(labels.boxes)
    kind, spans = example.spans(key)
    if kind == BYTES:
        return StoredMasks(False, list(_one_each(key, spans, count, Span(0, 0))), image_size)
    if kind != FLOATS or len(spans) != 1:
        raise ValueError(f"{key} is neither PNG files nor one list of floats. Write PNG masks.")
    offset, length = spans[0]
    for width, height in (labels.declared_size or image_size, image_size):
        if length == count * (each := 4 * width * height):
            spans = [Span(offset + each * place, each) for place in range(count)]
            return StoredMasks(True, spans, (width, height))
    raise ValueError(
        f"{key} has {length // 4:,} numbers, but {plural(count, 'box')} on an image of "
        f"{width} x {height} need {count * width * height:,}. Write a full-size mask for each box."
    )


def _first_text(example: Example, key: str) -> str:
    return next(iter(example.texts(key)), "")


def _image(example: Example) -> Span | None:
    kind, spans = example.spans("image/encoded")
    if not any(span.length for span in spans):
        return None
    if kind != BYTES or len(spans) > 1:
        raise ValueError("image/encoded is not one byte string. Store a JPEG or PNG file there.")
    if _first_text(example, "image/format").lower() == "raw":
        raise ValueError(
            "its image/format is raw, and bare pixels are not read. "
            "Store a JPEG or PNG file in image/encoded."
        )
    return spans[0]


def _declared_size(example: Example) -> tuple[int, int] | None:
    width, height = (next(iter(example.numbers(f"image/{s}")), 0) for s in ("width", "height"))
    if width >= 1 and height >= 1 and width * height <= MAX_PIXELS:
        return round(width), round(height)
    return None


def _boxes(example: Example) -> list[TaggedBox]:
    sides = [example.numbers(key) for key in _SIDES]
    count = len(sides[0])
    for key, values in zip(_SIDES, sides, strict=True):
        _check_length(key, values, count)
    corners: list[Box] = list(zip(*sides, strict=True))
    finite = [box for box in corners if math.isfinite(sum(box))]
    if finite and all(min(box[2:]) > _PIXELS_ABOVE for box in finite):
        raise ValueError(
            f"its boxes look like pixels (xmax {finite[0][2]:g}, ymax {finite[0][3]:g}), where 0 "
            "to 1 belongs. Divide x by the image's width and y by its height."
        )

    def column(name: str) -> Sequence[float]:
        return _one_each(_OBJECT + name, example.numbers(_OBJECT + name), count, 0)

    crowd = [bool(a or b) for a, b in zip(column("is_crowd"), column("group_of"), strict=True)]
    tags, difficult = _tags(example, count), map(bool, column("difficult"))
    return list(map(TaggedBox, tags, corners, column("area"), crowd, difficult))


def _tags(example: Example, count: int) -> list[ClassTag]:
    text_key, label_key = f"{_OBJECT}class/text", f"{_OBJECT}class/label"
    texts = _one_each(text_key, example.texts(text_key), count, "")
    labels = _one_each(label_key, example.numbers(label_key), count, None)
    tags = []
    for text, label in zip(texts, labels, strict=True):
        if label is not None and not (float(label).is_integer() and abs(label) < 2**63):
            raise ValueError(f"{label_key} holds {label:g}. Write class ids as an int64_list.")
        if label is None and not text:
            raise ValueError(f"a box has no class. Write {text_key} or {label_key} for each box.")
        tags.append(ClassTag(text or None, None if label is None else int(label)))
    return tags


def _one_each(key: str, values: Sequence[_Value], count: int, absent: _Value) -> Sequence[_Value]:
    if not values:
        return [absent] * count
    _check_length(key, values, count)
    return values


def _check_length(key: str, values: Sequence[object], count: int) -> None:
    if len(values) != count:
        raise ValueError(
            f"{key} has {plural(len(values), 'value')}, but {_SIDES[0]} has {count:,}. "
            "Write one value for each box in every list."
        )
