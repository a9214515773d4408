"""Check and copy a caller's arrays or tensors for one image. Bad input raises ValueError."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as mask_api

from steadydet.core.geometry.instances import Floats, Ints
from steadydet.core.geometry.masks import Rle, checked_areas
from steadydet.formats.coco_fields import parse_rle
from steadydet.metrics.overlap import Shapes
from steadydet.metrics.tally import Predicted, Truth

Fields = Mapping[str, Any]


def as_predicted(fields: Fields, iou_type: str, box_format: str) -> Predicted:
    labels = _labels(fields)
    shapes, areas = _shapes(fields, len(labels), iou_type, box_format)
    return Predicted(shapes, labels, areas, _numbers(fields, "scores", len(labels)))


def as_truth(fields: Fields, iou_type: str, box_format: str) -> Truth:
    labels = _labels(fields)
    shapes, areas = _shapes(fields, len(labels), iou_type, box_format)
    if fields.get("area") is not None:
        areas = _numbers(fields, "area", len(labels))
    crowd, difficult = (
        np.zeros(len(labels), bool)
        if fields.get(key) is None
        else _numbers(fields, key, len(labels)) != 0
        for key in ("iscrowd", "difficult")
    )
    return Truth(shapes, labels, areas, crowd, difficult)


def check_mask_sizes(truth: Truth, predicted: Predicted) -> None:
    if not isinstance(truth.shapes, np.ndarray):
        sizes = {(mask.height, mask.width) for mask in (*truth.shapes, *predicted.shapes)}
        if len(sizes) > 1:
            listed = " and ".join(f"{height} x {width}" for height, width in sorted(sizes)[:2])
            raise ValueError(f"its masks are {listed}; each must be at the image's original size")


def _array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):  # A tensor, on any device. numpy has no bfloat16.
        value = value.detach().cpu()
        value = (value.float() if str(value.dtype).endswith("bfloat16") else value).numpy()
    return np.asarray(value)


def _field(fields: Fields, key: str) -> Any:
    if not fields:
        return []
    if fields.get(key) is None:
        raise ValueError(f'"{key}" is missing')
    return fields[key]


def _labels(fields: Fields) -> Ints:
    labels = _array(_field(fields, "labels"))
    is_whole = labels.dtype.kind in "iub" or (labels.dtype.kind == "f" and not (labels % 1).any())
    if labels.ndim != 1 or not is_whole:
        raise ValueError('"labels" must be a list of whole numbers')
    return labels.astype(np.int64)


def _numbers(fields: Fields, key: str, count: int) -> Floats:
    values = _array(_field(fields, key)).astype(np.float64)
    if values.shape != (count,):
        raise ValueError(f'"{key}" has shape {values.shape}, but there are {count} labels')
    if not np.isfinite(values).all():
        raise ValueError(f'"{key}" holds a value that is not finite')
    return values


def _shapes(fields: Fields, count: int, iou_type: str, box_format: str) -> tuple[Shapes, Floats]:
    if iou_type == "segm":
        given = _field(fields, "masks") if count else []
        masks = [parse_rle(mask) if isinstance(mask, dict) else _encoded(mask) for mask in given]
        if len(masks) != count:
            raise ValueError(f'"masks" has {len(masks)} entries, but there are {count} labels')
        return masks, checked_areas(masks)
    given = _array(_field(fields, "boxes"))
    if given.shape != (count, 4) and (count or given.size):
        raise ValueError(f'"boxes" has shape {given.shape}, not ({count}, 4)')
    # float32 corners are subtracted in float32, as they are before they reach pycocotools.
    boxes = given.astype(np.result_type(given, np.float32)).reshape(-1, 4)
    if not np.isfinite(boxes).all():
        raise ValueError('"boxes" holds a value that is not finite')
    if box_format == "xyxy":
        boxes[:, 2:] -= boxes[:, :2]
    boxes = boxes.astype(np.float64, copy=False)
    return boxes, boxes[:, 2] * boxes[:, 3]


def _encoded(mask: Any) -> Rle:
    bitmap = _array(mask > 0.5 if hasattr(mask, "detach") else np.asarray(mask) > 0.5)
    if bitmap.ndim == 3 and len(bitmap) == 1:
        bitmap = bitmap[0]
    if bitmap.ndim != 2 or not bitmap.size:
        raise ValueError(f"a mask must be a COCO RLE or [height, width], not {bitmap.shape}")
    height, width = bitmap.shape
    return Rle(height, width, mask_api.encode(np.asfortranarray(bitmap, np.uint8))["counts"])
