"""A perfect detector looks at each tile. The merged result must be the scene that was drawn."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as mask_api

from steadydet.core.geometry.paste import SoftDetections
from steadydet.core.geometry.tiles import OVERLAP, Tiling

GRID = 28


def drawn(size, method, *arguments, **options):
    picture = Image.new("1", size)
    getattr(ImageDraw.Draw(picture), method)(*arguments, fill=1, **options)
    return np.asarray(picture)


def extent(bitmap):
    rows, columns = np.flatnonzero(bitmap.any(axis=1)), np.flatnonzero(bitmap.any(axis=0))
    return columns[0], rows[0], columns[-1] + 1, rows[-1] + 1


def seen(bitmaps, labels, window, masks=True, score=0.9):
    x0, y0, x1, y1 = window
    parts = [(b[y0:y1, x0:x1], label) for b, label in zip(bitmaps, labels, strict=True)]
    parts = [(part, label) for part, label in parts if part.any()]
    boxes = [extent(part) for part, _ in parts]
    grids = [
        Image.fromarray(part.astype(np.float32)).resize((GRID, GRID), Image.BILINEAR, box)
        for (part, _), box in zip(parts, boxes, strict=True)
    ]
    return SoftDetections(
        (x1 - x0, y1 - y0),
        np.array(boxes, np.float32).reshape(-1, 4),
        np.array([label for _, label in parts], np.int64),
        np.full(len(parts), score),
        np.array(grids, np.float32).reshape(-1, GRID, GRID) if masks else None,
        whole_pixels=False,
    )


def merged(size, tile, bitmaps, labels, masks=True, overview=False):
    tiling = Tiling(size, tile)
    for window in tiling.windows:
        tiling.add(seen(bitmaps, labels, window, masks))
    if overview:
        tiling.add_overview(seen(bitmaps, labels, (0, 0, *size), masks, 0.8))
    return tiling.merged()


def assert_is_the_scene(found, bitmaps, labels, least_iou=0.85):
    boxes = [tuple(box) for box in found.xyxy.tolist()]
    assert sorted(zip(boxes, found.labels.tolist(), strict=True)) == sorted(
        zip(map(extent, bitmaps), labels, strict=True)
    )
    for bitmap in bitmaps if found.grids is not None else ():
        ours = mask_api.decode(found.pasted().masks[boxes.index(extent(bitmap))].coco()) > 0
        assert (ours & bitmap).sum() / (ours | bitmap).sum() > least_iou


@pytest.mark.parametrize("seed", range(30))
def test_tiles_are_alike_and_cover_the_image_with_overlap(seed):
    rng = np.random.default_rng(seed)
    size, tile = rng.integers(1, 900, 2).tolist(), int(rng.integers(32, 400))
    windows = np.array(Tiling(size, tile).windows)
    assert (windows[:, 2:] - windows[:, :2] == np.minimum(size, tile)).all()
    for axis in (0, 1):
        starts, ends = np.unique(windows[:, axis]), np.unique(windows[:, axis + 2])
        assert starts[0] == 0 and ends[-1] == size[axis]
        assert (ends[:-1] - starts[1:] >= OVERLAP * tile).all()


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_every_object_comes_out_once_and_whole(seed, masks):
    rng = np.random.default_rng(seed)
    size, tile = rng.integers(200, 420, 2).tolist(), int(rng.integers(64, 130))
    bitmaps, taken = [], np.zeros(size[::-1], bool)
    for reach in (1.8, 0.9, 0.9, *[0.4] * 10, *[0.15] * 20):
        corner, sides = rng.random(2) * size, rng.uniform(0.5, 1, 2) * reach * tile + 4
        box = [*corner - sides / 2, *corner + sides / 2]
        if not ((region := drawn(size, "rectangle", box)) & taken).any():
            taken |= region
            bitmaps.append(drawn(size, rng.choice(["ellipse", "rectangle"]), box))
    labels = rng.integers(0, 2, len(bitmaps)).tolist()
    found = merged(size, tile, bitmaps, labels, masks, overview=seed % 2)
    assert_is_the_scene(found, bitmaps, labels)


@pytest.mark.parametrize("masks", [True, False])
def test_a_thin_slanted_object_is_stitched_across_many_tiles(masks):
    line = drawn((900, 500), "line", (20, 30, 880, 460), width=9)
    assert_is_the_scene(merged((900, 500), 128, [line], [0], masks), [line], [0], 0.8)


def test_neighbours_that_touch_across_a_seam_stay_apart():
    bars = [drawn((300, 100), "rectangle", (20, top, 280, top + 19)) for top in (10, 30, 50)]
    assert_is_the_scene(merged((300, 100), 100, bars, [0] * 3), bars, [0] * 3)


def test_the_overview_adds_only_what_is_too_large_for_a_tile():
    large, small = (
        drawn((300, 300), "ellipse", box) for box in ((0, 0, 200, 200), (250,) * 2 + (270,) * 2)
    )
    tiling = Tiling((300, 300), 100)
    for window in tiling.windows:
        tiling.add(seen([], [], window))
    tiling.add_overview(seen([large, small], [0, 0], (0, 0, 300, 300)))
    assert_is_the_scene(tiling.merged(), [large], [0])


def test_a_piece_under_the_threshold_still_completes_its_object():
    bar = drawn((170, 100), "rectangle", (10, 40, 160, 60))
    for least, count in ((0.5, 1), (0.95, 0)):
        tiling = Tiling((170, 100), 100, least)
        for window, score in zip(tiling.windows, (0.9, 0.4), strict=True):
            tiling.add(seen([bar], [0], window, score=score))
        assert_is_the_scene(tiling.merged(), [bar] * count, [0] * count)
