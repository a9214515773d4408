"""Advice from the objects' sizes and numbers, for `check`, `plan` and `train`."""

import numpy as np

from steadydet.core.geometry.resize import Resize
from steadydet.core.sizes import round_up
from steadydet.data.dataset import Split

_SAMPLED_IMAGES, _SAMPLED_OBJECTS = 2000, 200
_TOO_SMALL, _LARGE_ENOUGH = 12, 16  # In the pixels that the model sees.
_LONGEST_ADVISED_SIDE, _ADVISED_TILE = 1344, 512


def size_advice(split: Split, resize: Resize) -> str | None:
    """A larger size, or else tiles, if a quarter of the objects are too small to learn well."""
    sides, scales, long_sides = [], [], []
    for image in split.images[:: max(len(split) // _SAMPLED_IMAGES, 1)].tolist():
        objects, size = split.store.objects(image, masks=False), split.size(image)
        extents = objects.xywh[~objects.crowd, 2:]
        extents = extents[extents.min(axis=1) > 0][:: 1 + len(extents) // _SAMPLED_OBJECTS]
        sides.append(np.sqrt(extents).prod(axis=1))
        scales.append(np.sqrt(np.divide(resize.fitted(*size), size).prod()))
        long_sides.append(max(size))
    if not any(map(len, sides)):
        return None
    seen = np.quantile(np.concatenate([a * b for a, b in zip(sides, scales, strict=True)]), 0.25)
    if seen >= _TOO_SMALL:
        return None
    short, long = (
        round_up(int(side * _LARGE_ENOUGH / max(seen, 1e-3)), 32) for side in resize.size
    )
    remedy = f"--size {short},{long}"
    if long > _LONGEST_ADVISED_SIDE:
        native = np.quantile(np.concatenate(sides), 0.25)
        tile = max(round_up(int(_ADVISED_TILE * native / _LARGE_ENOUGH), 32), _ADVISED_TILE // 4)
        if 0.7 * _ADVISED_TILE <= tile <= 1.5 * _ADVISED_TILE < np.median(long_sides):
            remedy = f"--tile {_ADVISED_TILE}"
        elif 2 * tile <= np.median(long_sides):
            remedy = f"--tile {tile} --size {_ADVISED_TILE}"
        elif long > 2 * np.median(long_sides):
            remedy = "images with more detail"
    return (
        f"At --size {resize.size[0]},{resize.size[1]}, a quarter of the objects are at most "
        f"{seen:.1f} pixels across, which is hard to learn. Try {remedy}."
    )


def crowding_advice(objects: int, model: str, queries: int, *, tiled: bool = False) -> str | None:
    if objects <= queries:
        return None
    in_yaml = " (in RT-DETR's YAML, num_queries)" * model.startswith("rtdetr")
    return (
        f"Warning: {'a tile' if tiled else 'an image'} holds more objects (up to {objects:,}) than "
        f"{model} has queries ({queries:,}), so it can never find them all. Use "
        f"{'a smaller ' * tiled}--tile, or --set detr.queries={round_up(objects, 100)}{in_yaml}."
    )
