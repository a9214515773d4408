"""Measure how much AP depends on the choice of images, by scoring resampled sets of them."""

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
    """How many times each resampled set holds each image. The seed is fixed, so results repeat."""
    rng = np.random.default_rng(0)
    weights = np.zeros((RESAMPLES, images), np.uint8)
    for row in weights:
        row[:] = np.bincount(rng.integers(max(images, 1), size=images), minlength=images)
    return weights


def resampled(tally: Tally, weights: NDArray[np.uint8]) -> dict[str, Floats]:
    """AP, AP50 and AP75 of each resampled set. A set with no objects gets NaN."""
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
    biases = _subset_biases(tally, figures, images / total_images) if total_images else {}
    bounds = {}
    for name, values in drawn.items():
        margin, bias = _Z * _spread(values), biases.get(name, 0.0)
        low, high = figures[name] - margin + min(bias, 0), figures[name] + margin + max(bias, 0)
        defined = figures[name] > UNDEFINED
        bounds[name] = [max(low, 0.0), min(high, 1.0)] if defined else [UNDEFINED] * 2
    return bounds


def _subset_biases(tally: Tally, figures: Mapping[str, float], share: float) -> dict[str, float]:
    """How far each figure may differ on the whole set, because the subset is small.

    AP over few objects of a class is too high, often by more than its spread. Scoring halves of the
    subset measures this bias, which is assumed to shrink no faster than 1 / sqrt(images).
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
    """Test B minus A. Both use the same resampled sets, so an image's difficulty cancels out."""
    assert a.images.keys() == b.images.keys()
    weights = draw_weights(len(a.images))
    a_samples, b_samples = resampled(a, weights), resampled(b, weights)
    tests = {}
    for name in a_samples:
        difference, gaps = b_figures[name] - a_figures[name], b_samples[name] - a_samples[name]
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
