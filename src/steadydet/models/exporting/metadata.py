"""What an exported file says about itself."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadydet.models.exporting.variant import PLAIN, Variant
from steadydet.models.spec import ModelSpec


def metadata(spec: ModelSpec, variant: Variant = PLAIN) -> dict[str, Any]:
    ids = class_ids(spec, variant).tolist()
    masks = {"size": spec.mask_size, "threshold": 0.5, "whole_pixels": spec.whole_pixel_masks}
    masks |= {"on_corners": True} if spec.tensorflow else {}
    return {
        "version": 1,
        "model": spec.name,
        "classes": [
            {"id": key, "name": category.name}
            for key, category in zip(ids, spec.classes, strict=True)
        ],
        "preprocessing": _preprocessing(spec, variant),
        "boxes": "x0, y0, x1, y1, in the input's pixels" + ", best first" * variant.nms,
        "masks": masks if spec.masks else None,
        "score_threshold": spec.score_threshold,
        "max_dets": spec.max_dets,
        "batch": variant.batch or (1 if variant.tensorrt else None),
        "precision": variant.precision,
        "nms_iou": None if variant.nms else spec.nms_iou,  # For the caller's own NMS.
    }


def class_ids(spec: ModelSpec, variant: Variant) -> NDArray[Any]:
    """Numbers if all fit in int64, and else text. TensorRT has no text, so it gets positions."""
    ids = [category.id for category in spec.classes]
    if all(isinstance(key, int) and abs(key) < 1 << 63 for key in ids):
        return np.array(ids, np.int64)
    if variant.tensorrt:
        return np.arange(len(ids), dtype=np.int64)
    return np.array(list(map(str, ids)), object)


def _preprocessing(spec: ModelSpec, variant: Variant) -> dict[str, Any]:
    resize, batch = spec.resizing, "batch, " * variant.has_batch_axis
    facts = {
        "in_graph": not variant.tensorrt,
        "input": f"uint8 RGB, [{batch}height, width, 3], upright, of any size",
        "size": list(resize.size),
        "resize": resize.mode,
        "filter": "bilinear, asymmetric" if resize.is_pointwise else "bilinear, antialiased",
        "mean": list(spec.mean),
        "std": list(spec.std),
    }
    if variant.tensorrt:
        sizes = [resize.fitted(1, 1)]
        if resize.mode == "fit":
            sizes = [(side, side) for side in range(1, resize.size[1] + 1)]
        widths, heights = zip(*(resize.canvas([size]) for size in sizes), strict=True)
        facts["canvas"] = {"widths": sorted({*widths}), "heights": sorted({*heights})}
        facts["input"] = "float32 RGB from 0 to 255, [batch, height, width, 3], resized and padded"
    return facts
