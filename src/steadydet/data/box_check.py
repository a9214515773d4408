"""Which boxes training cannot take as they are."""

import numpy as np

from steadydet.core.geometry.instances import Flags, Floats, Ints

MIN_VISIBLE_SHARE = 0.2  # An object that shows less than this is neither target nor background.
SHARES_AS_PIXELS = "boxes that look normalised (0 to 1) in a format of pixels are taken as pixels"
CORNERS_AS_SIDES = "boxes that look like corners (x0, y0, x1, y1) stop training"
_SMALLEST_IMAGE = 8  # In an image with shorter sides, a box may truly lie inside the first pixel.
_MIXERS = np.array([pow(0x9E3779B97F4A7C15, n, 1 << 64) for n in range(1, 7)], np.uint64)
_EDGE_TOLERANCE = 1.0  # Exporters round boxes past the edge by up to a pixel.


def shape_problems(xywh: Floats, sizes: Ints) -> dict[str, Flags]:
    """For each fault in a box's shape, the boxes that have it. An image size of 0 means unknown."""
    least = xywh[:, 2:].min(axis=1)
    is_tiny = (sizes[:, 0] > 0) & (sizes.max(axis=1) < _SMALLEST_IMAGE)
    is_share = (np.abs(xywh) <= 1).all(axis=1) & (least > 0) & (least < 1)
    return {
        "boxes with no width or height are not trained on": least == 0,
        "inverted boxes, with a negative width or height, are not trained on": least < 0,
        SHARES_AS_PIXELS: is_share & ~is_tiny,
    }


def look_like_corners(xywh: Floats, sizes: Ints, areas: Floats, mask_boxes: Floats) -> bool:
    """Whether a file wrote corners in place of sides. `mask_boxes` is NaN for no mask."""
    corner, far = xywh[:, :2], xywh[:, 2:]
    with np.errstate(all="ignore"):
        fits = (corner < far).all(axis=1) & ((far <= sizes + _EDGE_TOLERANCE) | (sizes == 0)).all(
            axis=1
        )
        by_area = np.isclose(areas, (far - corner).prod(axis=1), 0.01) & ~np.isclose(
            areas, far.prod(axis=1), 0.01
        )
        by_mask = (np.abs(mask_boxes[:, 2:] - (far - corner)) <= 2).all(axis=1) & (corner > 4).any(
            axis=1
        )
        overflows = ((corner + far > 1.1 * sizes) & (sizes > 0)).any(axis=1)
    has_evidence = (by_area | by_mask).mean() > 0.5 or (
        overflows.mean() > 0.2 and overflows.sum() > 2
    )
    return bool(fits.mean() > 0.98 and has_evidence)


def repeated(images: Ints, labels: Ints, xywh: Floats) -> Flags:
    """The objects that have the image, class and box of an earlier one."""
    rows = np.column_stack([images, labels, xywh + 0.0])
    bits = rows.view(np.uint64)
    # Sorting one hash is several times quicker than sorting by six columns.
    order = np.argsort((bits ^ bits >> np.uint64(32)) @ _MIXERS, kind="stable")
    rows, is_repeat = rows[order], np.zeros(len(rows), bool)
    is_repeat[order[1:]] = (rows[1:] == rows[:-1]).all(axis=1)
    return is_repeat


def edge_problems(xywh: Floats, sizes: Ints) -> dict[str, Flags]:
    """For each fault at an image's edge, the boxes that have it. A size of 0 means unknown."""
    corner, extent = xywh[:, :2], xywh[:, 2:]
    checked = (extent.min(axis=1) > 0) & (sizes[..., 0] > 0)
    with np.errstate(all="ignore"):
        far = corner + extent
        visible = ((far.clip(0, sizes) - corner.clip(0, sizes)) / extent).prod(axis=1)
    outside = checked & (visible < MIN_VISIBLE_SHARE)
    past = ((corner < -_EDGE_TOLERANCE) | (far > sizes + _EDGE_TOLERANCE)).any(axis=1)
    return {
        "boxes mostly outside their image are not trained on": outside,
        "boxes past the image's edge are clipped in training": checked & past & ~outside,
    }
