"""Orders of large arrays, built on numpy's unstable sorts, which are several times faster."""

import numpy as np

from steadydet.core.geometry.instances import Floats, Ints

_LOW_HALF = 0xFFFF_FFFF


def stable_order(keys: Ints) -> Ints:
    """A stable argsort, for int64 keys under 2**31."""
    return np.sort(keys << 32 | np.arange(len(keys))) & _LOW_HALF


def best_first(scores: Floats) -> Ints:
    """The order of falling scores, in which equal ones keep their places."""
    order = np.argsort(-scores)
    ordered = scores[order]
    # With each score's rank in the high half and its row in the low, a second sort settles ties.
    order[1:] |= (ordered[1:] != ordered[:-1]).cumsum(dtype=np.int64) << 32
    return np.sort(order) & _LOW_HALF


def distinct(values: Ints) -> tuple[list[int], Ints]:
    """The distinct values in order, and each value's place among them."""
    if len(values) and int(values.max()) - int(lowest := values.min()) < len(values):
        steps = values - lowest
        is_present = np.bincount(steps) > 0
        return (is_present.nonzero()[0] + lowest).tolist(), (is_present.cumsum() - 1)[steps]
    found, places = np.unique(values, return_inverse=True)
    return found.tolist(), places
