"""How much AP depends on which images were drawn: resample them, and score each set again."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadydet.core.geometry.instances import Floats
from steadydet.metrics.curves import UNDEFINED, average_precisions, counted_objects, unpack
from steadydet.metrics.tally import Tally

RESAMPLES = 500
_HALVES = 100
_Z = NormalDist().inv_cdf(0.975)
_CELLS_AT_ONCE = 1 << 18


def draw_weights(images: int) -> NDArray[np.uint8]:
    """How often each set has each image. The draw is fixed, so results repeat."""
    rng = np.random.default_rng(0)
    weights = np.zeros((RESAMPLES, images), np.uint8)
    for row in weights:
        row[:] = np.bincount(rng.integers(max(images, 1), size=images), minlength=images)
    return weights


def resampled(tally: Tally, weights: NDArray[np.uint8]) -> dict[str, Floats]:
    """Each figure on each set; NaN on a set with no objects."""
    totals = np.zeros((10 if tally.protocol == "coco" else 1, len(weights)))
    classes = np.zeros(len(weights))
    for ranked in tally.by_class(tally.labels()):
        if not counted_objects(ranked, 0).any():
            continue
        lanes = unpack(ranked)
        step = max(_CELLS_AT_ONCE // (len(ranked.images) + len(ranked.object_images)), 1)
        for start in range(0, len(weights), step):
            sets = slice(start, start + step)
            scores = average_precisions(ranked, lanes, weights[sets].astype(int), tally.protocol)
            totals[:, sets] += np.nan_to_num(scores)
            classes[sets] += ~np.isnan(scores[0])
    means = totals / np.where(classes > 0, classes, np.nan)
    figures = {"AP": means.mean(axis=0), "AP50": means[0]}
    return figures | ({"AP75": means[5]} if tally.protocol == "coco" else {})


def intervals(
    tally: Tally, figures: Mapping[str, float], total_images: int | None
) -> dict[str, list[float]]:
    """With `total_images` the tally is a subset, and the interval is for the whole set."""
    images = len(tally.images)
    drawn = resampled(tally, draw_weights(images))
    drifts = _drifts(tally, figures, images / total_images) if total_images else {}
    found = {}
    for name, values in drawn.items():
        reach, drift = _Z * _spread(values), drifts.get(name, 0.0)
        low, high = figures[name] - reach + min(drift, 0), figures[name] + reach + max(drift, 0)
        defined = figures[name] > UNDEFINED
        found[name] = [max(low, 0.0), min(high, 1.0)] if defined else [UNDEFINED] * 2
    return found


def _drifts(tally: Tally, figures: Mapping[str, float], share: float) -> dict[str, float]:
    """How far each figure may still move on the way to the whole set.

    AP on few objects of a class is too high, often by more than its spread. Halves of the subset
    show by how much. The excess is taken to fall no faster than one over the root of the size.
    """
    rng, half = np.random.default_rng(0), np.arange(len(tally.images)) % 2
    halves = np.array([rng.permutation(half) for _ in range(_HALVES // 2)], np.uint8)
    scale = (1 - share**0.5) / (2**0.5 - 1)
    return {
        name: scale * (figures[name] - float(np.nanmean(values)))
        for name, values in resampled(tally, np.vstack([halves, 1 - halves])).items()
        if not np.isnan(values).all()
    }


def paired_test(
    a: Tally, b: Tally, a_figures: Mapping[str, float], b_figures: Mapping[str, float]
) -> dict[str, dict[str, Any]]:
    """B less A. Both are scored on the same sets, so what an image costs them both cancels."""
    assert a.images.keys() == b.images.keys()
    weights = draw_weights(len(a.images))
    ours, theirs = resampled(a, weights), resampled(b, weights)
    tests = {}
    for name in ours:
        difference, gaps = b_figures[name] - a_figures[name], theirs[name] - ours[name]
        # One image shows no spread at all, and so can prove nothing.
        spread = max(_spread(gaps), 1e-12) if len(a.images) > 1 else 1.0
        tests[name] = {
            "a": a_figures[name],
            "b": b_figures[name],
            "difference": difference,
            "interval": [difference - _Z * spread, difference + _Z * spread],
            "p_value": 2 * NormalDist().cdf(-abs(difference) / spread),
        }
    return tests


def _spread(values: Floats) -> float:
    values = values[~np.isnan(values)]
    return float(values.std()) if len(values) else 0.0
