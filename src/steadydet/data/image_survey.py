"""Decode every image to its end, and find those that occur twice. Each leaves 73 bytes behind."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from steadydet.core.geometry.instances import Flags, Ints
from steadydet.core.problems import Problems
from steadydet.core.reporter import Reporter
from steadydet.core.sizes import MIB
from steadydet.data.dataset import Split
from steadydet.data.image_check import UNREADABLE
from steadydet.data.pixels.decode import UnreadableImageError, decode
from steadydet.data.pixels.image_copy import open_bytes
from steadydet.data.pixels.warp import Warp

# Look-alikes are found by a tiny grey picture, and confirmed on a larger one in colour.
_TINY_SIDE, _TINY_TOLERANCE = 8, 3
_DECODED_SIDE = 64
_CLOSE_SIDE, _CLOSE_TOLERANCE = 96, 16
_CANDIDATES = 4096


class Survey(NamedTuple):
    """A row for each image of the split's store."""

    split: Split
    readable: Flags
    digests: Ints
    thumbnails: NDArray[np.uint8]


def survey_images(split: Split, problems: Problems, reporter: Reporter) -> Survey:
    count = len(split.store)
    thumbnails = np.zeros((count, _TINY_SIDE**2), np.uint8)
    survey = Survey(split, np.zeros(count, bool), np.zeros(count, np.int64), thumbnails)
    for done, image in enumerate(map(int, split.images), 1):
        reporter.progress(f"Decoding image {done:,} of {len(split):,} of {split.source}")
        file, digest = split.path(image), hashlib.sha256()
        try:
            grey = shrunk(split, image, _DECODED_SIDE, _DECODED_SIDE).convert("L")
            with open_bytes(file) as content:
                while chunk := content.read(MIB):
                    digest.update(chunk)
        except (UnreadableImageError, OSError) as error:
            problems.add(UNREADABLE, f"{split.store.image_place(image)}: {file} ({error})")
            continue
        survey.readable[image] = True
        survey.digests[image] = int.from_bytes(digest.digest()[:8], "big", signed=True)
        thumbnails[image] = np.asarray(grey.reduce(_DECODED_SIDE // _TINY_SIDE)).ravel()
    for image, first in _same_bytes(survey, survey):
        if image != first:
            problems.add("duplicate images are kept", _pair(survey, image, survey, first))
    return survey


def shrunk(split: Split, image: int, width: int, height: int) -> Image.Image:
    warp = Warp((0, 0, *split.size(image)), width, height)
    return decode(split.path(image), int(split.frames[image, 2]), warp)


def find_shared(ours: Survey, theirs: Survey, their_name: str, problems: Problems) -> None:
    left = ours.readable.copy()
    for image, twin in _same_bytes(ours, theirs):
        kind = f"images that are also in the {their_name} split make scores mislead"
        problems.add(kind, _pair(ours, image, theirs, twin))
        left[image] = False
    for image, twin in _look_alikes(ours, np.flatnonzero(left), theirs):
        kind = f"images that look the same as one in the {their_name} split make scores mislead"
        problems.add(kind, _pair(ours, image, theirs, twin))


def _same_bytes(ours: Survey, theirs: Survey) -> Iterator[tuple[int, int]]:
    """Each of our images that they have too, and their first copy of it."""
    rows = np.flatnonzero(theirs.readable)
    digests, firsts = np.unique(theirs.digests[rows], return_index=True)
    for image in np.flatnonzero(ours.readable & np.isin(ours.digests, digests)).tolist():
        yield image, int(rows[firsts[digests.searchsorted(ours.digests[image])]])


def _look_alikes(ours: Survey, images: Ints, theirs: Survey) -> Iterator[tuple[int, int]]:
    """Copies that were saved again or resized. Only images of like brightness are compared."""
    rows, totals = np.flatnonzero(theirs.readable), theirs.thumbnails.sum(axis=1, dtype=np.int64)
    rows = rows[np.argsort(totals[rows], kind="stable")]
    totals = totals[rows]
    for image in images.tolist() if len(rows) else ():
        own = ours.thumbnails[image].astype(np.int16)
        middle = int(totals.searchsorted(own.sum()))
        near = rows[max(middle - _CANDIDATES // 2, 0) : middle + _CANDIDATES // 2]
        gaps = np.abs(theirs.thumbnails[near] - own)
        best = gaps.sum(axis=1).argmin()
        twin = int(near[best])
        if gaps[best].max() <= _TINY_TOLERANCE and _look_alike(ours, image, theirs, twin):
            yield image, twin


def _look_alike(ours: Survey, image: int, theirs: Survey, twin: int) -> bool:
    pair = ((ours.split, image), (theirs.split, twin))
    side = min(_CLOSE_SIDE, *(length for split, row in pair for length in split.size(row)))
    # Decoding at twice the side keeps the blocks of a JPEG's draft out of the comparison.
    one, other = (
        np.asarray(shrunk(split, row, 2 * side, 2 * side).reduce(2), np.int16)
        for split, row in pair
    )
    return bool(np.abs(one - other).max() <= _CLOSE_TOLERANCE)


def _pair(ours: Survey, image: int, theirs: Survey, twin: int) -> str:
    place = ours.split.store.image_place(image)
    return f"{place}: {ours.split.path(image)} and {theirs.split.path(twin)}"
