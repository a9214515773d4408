"""Which boxes training cannot take as they are."""

import numpy as np

from steadydet.core.instances import Flags, Floats, Ints

MIN_VISIBLE_SHARE = 0.2  # Less of an object than this is neither a target nor background.
_EDGE_TOLERANCE = 1.0  # Exporters round boxes past the edge by up to a pixel.


def edge_problems(xywh: Floats, sizes: Ints) -> dict[str, Flags]:
    """For each kind of problem, the boxes that have it. A size of 0 is not known yet."""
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
