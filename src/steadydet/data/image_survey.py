"""Decode every image in full, and find duplicates. Memory holds 73 bytes per image."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from steadydet.core.cores import usable_cores
from steadydet.core.geometry.instances import Flags, Ints
from steadydet.core.problems import Problems
from steadydet.core.reporter import Reporter
from steadydet.data.dataset import Split
from steadydet.data.image_check import UNREADABLE
from steadydet.data.indexing.cache import file_digest
from steadydet.data.pixels.decode import UnreadableImageError, decode
from steadydet.data.pixels.warp import Warp

# Look-alikes are found by a tiny grey picture, and confirmed on a larger one in colour.
_TINY_SIDE, _TINY_TOLERANCE = 8, 3
_DECODED_SIDE = 64
_CLOSE_SIDE, _CLOSE_TOLERANCE = 96, 16
_CANDIDATES = 4096
_MOST_THREADS, _IMAGES_IN_A_ROUND = 4, 128
_MOST_PIXELS_AT_ONCE = 8_000_000  # Large images get fewer threads, down to one.


class Survey(NamedTuple):
    """A row for each image of the split's store."""

    split: Split
    readable: Flags
    digests: Ints
    thumbnails: NDArray[np.uint8]


def survey_images(split: Split, problems: Problems, reporter: Reporter) -> Survey:
    count, most_threads = len(split.store), min(usable_cores(), _MOST_THREADS)
    thumbnails = np.zeros((count, _TINY_SIDE**2), np.uint8)
    survey = Survey(split, np.zeros(count, bool), np.zeros(count, np.int64), thumbnails)
    for start in range(0, len(split), _IMAGES_IN_A_ROUND):
        reporter.progress(f"Decoding image {start + 1:,} of {len(split):,} of {split.source}")
        images = [int(image) for image in split.images[start : start + _IMAGES_IN_A_ROUND]]
        largest = max(math.prod(split.size(image)) for image in images)
        threads = min(_MOST_PIXELS_AT_ONCE // max(largest, 1), most_threads)
        with ThreadPoolExecutor(max(threads, 1)) as pool:
            for fault in filter(None, pool.map(partial(_fill_row, survey), images)):
                problems.add(UNREADABLE, fault)
    for image, first in _same_bytes(survey, survey):
        if image != first:
            problems.add("duplicate images are kept", _describe_pair(survey, image, survey, first))
    return survey


def _fill_row(survey: Survey, image: int) -> str | None:
    """Returns what is wrong with the image, if it cannot be read."""
    split, file = survey.split, survey.split.path(image)
    try:
        grey = shrunk(split, image, _DECODED_SIDE, _DECODED_SIDE).convert("L")
        survey.digests[image] = int(file_digest(file)[:15], 16)
    except (UnreadableImageError, OSError) as error:
        return f"{split.store.image_place(image)}: {file} ({error})"
    survey.readable[image] = True
    survey.thumbnails[image] = np.asarray(grey.reduce(_DECODED_SIDE // _TINY_SIDE)).ravel()
    return None


def shrunk(split: Split, image: int, width: int, height: int) -> Image.Image:
    warp = Warp((0, 0, *split.size(image)), width, height)
    return decode(split.path(image), int(split.frames[image, 2]), warp)


def find_shared(survey: Survey, other: Survey, other_name: str, problems: Problems) -> None:
    unmatched = survey.readable.copy()
    for image, twin in _same_bytes(survey, other):
        kind = f"images that are also in the {other_name} split make scores mislead"
        problems.add(kind, _describe_pair(survey, image, other, twin))
        unmatched[image] = False
    for image, twin in _look_alikes(survey, np.flatnonzero(unmatched), other):
        kind = f"images that look the same as one in the {other_name} split make scores mislead"
        problems.add(kind, _describe_pair(survey, image, other, twin))


def _same_bytes(survey: Survey, other: Survey) -> Iterator[tuple[int, int]]:
    """Each image of `survey` whose bytes are also in `other`, with its first copy there."""
    rows = np.flatnonzero(other.readable)
    digests, firsts = np.unique(other.digests[rows], return_index=True)
    for image in np.flatnonzero(survey.readable & np.isin(survey.digests, digests)).tolist():
        yield image, int(rows[firsts[digests.searchsorted(survey.digests[image])]])


def _look_alikes(survey: Survey, images: Ints, other: Survey) -> Iterator[tuple[int, int]]:
    """Find copies that were saved again or resized, among the images of similar brightness."""
    rows, totals = np.flatnonzero(other.readable), other.thumbnails.sum(axis=1, dtype=np.int64)
    rows = rows[np.argsort(totals[rows], kind="stable")]
    totals = totals[rows]
    for image in images.tolist() if len(rows) else ():
        thumbnail = survey.thumbnails[image].astype(np.int16)
        middle = int(totals.searchsorted(thumbnail.sum()))
        near = rows[max(middle - _CANDIDATES // 2, 0) : middle + _CANDIDATES // 2]
        gaps = np.abs(other.thumbnails[near] - thumbnail)
        best = gaps.sum(axis=1).argmin()
        twin = int(near[best])
        if gaps[best].max() <= _TINY_TOLERANCE and _match_in_colour(survey, image, other, twin):
            yield image, twin


def _match_in_colour(survey: Survey, image: int, other: Survey, twin: int) -> bool:
    pair = ((survey.split, image), (other.split, twin))
    side = min(_CLOSE_SIDE, *(length for split, row in pair for length in split.size(row)))
    # Decoding at twice the side keeps the blocks of a JPEG's draft out of the comparison.
    pixels, twin_pixels = (
        np.asarray(shrunk(split, row, 2 * side, 2 * side).reduce(2), np.int16)
        for split, row in pair
    )
    return bool(np.abs(pixels - twin_pixels).max() <= _CLOSE_TOLERANCE)


def _describe_pair(survey: Survey, image: int, other: Survey, twin: int) -> str:
    place = survey.split.store.image_place(image)
    return f"{place}: {survey.split.path(image)} and {other.split.path(twin)}"
