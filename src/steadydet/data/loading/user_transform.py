"""`train(transform=...)`: pass a sample through a user's function, and check what comes back."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from steadydet.core.errors import InputError, first_line
from steadydet.data.loading.sample import Sample
from steadydet.data.loading.targets import MIN_SIDE, Targets

Transform = Callable[[Any, Any, Any, int], Any]  # Image, boxes, masks and seed; see the manual.
Layers = NDArray[np.uint16]  # [layers, height, width]. Each pixel holds an object's number, or 0.
_HALF_OPAQUE = 127


def name_of(transform: Transform) -> str:
    if not callable(transform):
        raise InputError("transform= takes a function of image, boxes, masks and seed.")
    return str(getattr(transform, "__name__", type(transform).__name__))


def transformed(transform: Transform, sample: Sample) -> Sample:
    """Raises InputError, with the function's own error as its cause."""
    if not (targets := sample.targets):
        return sample
    regions = targets.ignored_xyxy[_has_size(targets.ignored_xyxy)]
    corners = np.concatenate([targets.xyxy, regions])
    boxes = np.column_stack([corners, np.arange(1, len(corners) + 1, dtype=np.float32)])
    try:
        layers, layer_of = _as_layers(targets, sample.pixels.shape[:2])
        given = sample.pixels.copy(), boxes, layers.copy() if len(layers) else None
        image, new_boxes, new_layers = transform(*given, sample.plan.seed % 2**32)
        image = _like(image, sample.pixels, "image")
        new_layers = _like(new_layers, layers, "masks") if len(layers) else layers
        xyxy, rows = _boxes(new_boxes, len(corners), image.shape[1::-1])
    except Exception as error:
        raise InputError(
            f"transform={name_of(transform)} failed on {sample.plan.first.path} "
            f"({type(error).__name__}: {first_line(error)}). Correct it, and run again to resume."
        ) from error
    is_object = rows < len(targets.labels)
    moved, rows, ignored = xyxy[is_object], rows[is_object], xyxy[~is_object]
    grids, masks_changed = targets.masks[rows], not np.array_equal(new_layers, layers)
    for place, (row, box) in enumerate(zip(rows.tolist(), moved, strict=True)):
        # An untouched mask keeps its grid, which for a small object is finer than the pixels.
        is_touched = masks_changed or not np.allclose(box, targets.xyxy[row], atol=0.01)
        if row in layer_of and is_touched:
            grids[place] = _grid_over(new_layers[layer_of[row]], box, grids.shape[1]) == row + 1
    result = Targets(moved, targets.labels[rows], grids, targets.has_mask[rows], ignored)
    return sample._replace(pixels=image, targets=result)


def _as_layers(targets: Targets, shape: tuple[int, ...]) -> tuple[Layers, dict[int, int]]:
    """Objects share a layer unless they overlap. Also returns each object's layer, by its row."""
    layers: list[NDArray[np.uint16]] = []
    layer_of, (height, width) = {}, shape
    for row in np.flatnonzero(targets.has_mask).tolist() if targets.masks.size else ():
        x0, y0, x1, y1 = targets.xyxy[row].round().astype(int).tolist()
        x0, y0 = min(max(x0, 0), width - 1), min(max(y0, 0), height - 1)
        x1, y1 = min(max(x1, x0 + 1), width), min(max(y1, y0 + 1), height)
        grid = Image.fromarray(targets.masks[row]).convert("L")
        inside = np.asarray(grid.resize((x1 - x0, y1 - y0), Image.Resampling.BILINEAR))
        inside, window = inside > _HALF_OPAQUE, np.s_[y0:y1, x0:x1]
        free = (n for n, layer in enumerate(layers) if not layer[window][inside].any())
        layer_of[row] = next(free, len(layers))
        if layer_of[row] == len(layers):
            layers.append(np.zeros(shape, np.uint16))
        layers[layer_of[row]][window][inside] = row + 1
    return np.array(layers, np.uint16), layer_of


def _grid_over(layer: NDArray[np.uint16], box: NDArray[np.float32], side: int) -> NDArray[Any]:
    centres = box[:2] + (np.arange(side)[:, None] + 0.5) / side * (box[2:] - box[:2])
    xs, ys = np.minimum(centres.astype(int), np.subtract(layer.shape[::-1], 1)).T
    return layer[ys[:, None], xs]


def _like(returned: Any, given: NDArray[Any], name: str) -> NDArray[Any]:
    array = np.array(returned, order="C")  # A copy, since the function may reuse its buffer.
    if (array.shape, array.dtype) != (given.shape, given.dtype):
        raise ValueError(
            f"it must return {name} as it got it, {given.dtype} of shape {given.shape}, and not "
            f"{array.dtype} of shape {array.shape}"
        )
    return array


def _boxes(
    returned: Any, count: int, size: tuple[int, ...]
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """The boxes that are still in the image, and the row that each was given in."""
    boxes = np.asarray(returned, np.float32)
    if boxes.size and (boxes.shape[1:] != (5,) or not np.isfinite(boxes).all()):
        raise ValueError("each box must be five finite values: x0, y0, x1, y1 and its number")
    boxes = boxes.reshape(-1, 5)
    rows = boxes[:, 4].round().astype(np.int64) - 1
    if len(set(rows.tolist()) & set(range(count))) < len(rows):
        raise ValueError("it may move or remove boxes, but not add any or change their numbers")
    if (boxes[:, 2:4] < boxes[:, :2]).any():
        raise ValueError("a box ends before it starts; after a flip, swap its two edges")
    xyxy = boxes[:, :4].clip(0, np.tile(size, 2)).astype(np.float32)
    return xyxy[_has_size(xyxy)], rows[_has_size(xyxy)]


def _has_size(xyxy: NDArray[np.float32]) -> NDArray[np.bool_]:
    return np.asarray((xyxy[:, 2:] - xyxy[:, :2]).min(axis=1) >= MIN_SIDE)
