"""Put a micro-batch on the device in one copy: pixels, sizes and padded labels share a buffer."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadydet.core.sizes import round_up
from steadydet.data.loading.sample import Sample
from steadydet.models.batch import BatchTargets, Images
from steadydet.models.boxes import PaddedBoxes
from steadydet.runtime.devices import Device

_SHORTEST_PADDING = 8
_ALIGNMENT = 16  # In bytes. A view must start at a multiple of its type's size.


def upload_images(device: Device, samples: Sequence[Sample], canvas: tuple[int, int]) -> Images:
    return _upload(device, samples, canvas, [])[0]


def upload_labelled(
    device: Device, samples: Sequence[Sample], canvas: tuple[int, int]
) -> tuple[Images, BatchTargets]:
    """`batch_objects` counts only these samples. A caller that splits a batch must replace it."""
    targets = [sample.targets for sample in samples if sample.targets is not None]
    xyxy, labels, masks, has_mask, crowds = zip(*targets, strict=True)
    counts, seeds = tuple(map(len, xyxy)), tuple(sample.plan.seed for sample in samples)
    crowd_counts = tuple(map(len, crowds))
    present, in_crowds = _places(counts), _places(crowd_counts)
    mask_rows = np.where(np.concatenate(has_mask), np.arange(sum(counts)), -1)
    mask_places = np.arange(_padded_length(sum(counts))) < sum(counts)
    arrays = [
        _spread(np.concatenate(xyxy), present),
        _spread(np.concatenate(crowds), in_crowds),
        _spread(np.concatenate(labels), present),
        present,
        _spread(np.concatenate(masks), mask_places),
        _spread(mask_rows, present, padding=-1),
        np.array(seeds, np.int64),
    ]
    images, sent = _upload(device, samples, canvas, arrays)
    boxes = PaddedBoxes(sent[0], counts), PaddedBoxes(sent[1], crowd_counts)
    return images, BatchTargets(seeds, counts, *boxes, *sent[2:])


def _upload(
    device: Device, samples: Sequence[Sample], canvas: tuple[int, int], arrays: list[NDArray[Any]]
) -> tuple[Images, list[Tensor]]:
    shape = (len(samples), canvas[1], canvas[0], 3)
    arrays = [np.array([sample.pixels.shape[:2] for sample in samples], np.float32), *arrays]
    kind = samples[0].pixels.dtype
    lengths = [math.prod(shape) * kind.itemsize, *(array.nbytes for array in arrays)]
    *starts, total = np.cumsum([0, *(round_up(length, _ALIGNMENT) for length in lengths)]).tolist()
    spans = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
    # The padding around an image is not cleared here, because `Detector.normalised` zeroes it.
    buffer = device.host_buffer(total)
    host = buffer.numpy()
    for slot, sample in zip(host[spans[0]].view(kind).reshape(shape), samples, strict=True):
        height, width, _ = sample.pixels.shape
        slot[:height, :width] = sample.pixels
    for span, array in zip(spans[1:], arrays, strict=True):
        host[span] = array.ravel().view(np.uint8)
    sent = device.send(buffer)
    sizes, *columns = (
        sent[span].view(getattr(torch, array.dtype.name)).view(array.shape)
        for span, array in zip(spans[1:], arrays, strict=True)
    )
    return Images(sent[spans[0]].view(getattr(torch, kind.name)).view(shape), sizes), columns


def _padded_length(count: int) -> int:
    """Round up to a power of two, because the allocator caches a block for each new size."""
    return 1 << (max(count, _SHORTEST_PADDING) - 1).bit_length()


def _places(counts: tuple[int, ...]) -> NDArray[np.bool_]:
    """Flags of shape [images, padded length]: True for an object, False for padding."""
    return np.arange(_padded_length(max(counts))) < np.array(counts)[:, None]


def _spread(rows: NDArray[Any], places: NDArray[np.bool_], padding: int = 0) -> NDArray[Any]:
    padded = np.full((*places.shape, *rows.shape[1:]), padding, rows.dtype)
    padded[places] = rows
    return padded
