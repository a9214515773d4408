"""Run the model on samples, as many at once as the plan allows."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from steadydet.core.geometry.paste import SoftDetections
from steadydet.core.geometry.resize import Resize
from steadydet.data.loading.sample import Job, Sample
from steadydet.engine.upload import upload_images
from steadydet.models import host
from steadydet.models.detector import Detector
from steadydet.runtime.devices import Device
from steadydet.runtime.governor import Governor, Phase
from steadydet.runtime.stop import StopRequest


def by_canvas(jobs: Iterable[Job], resize: Resize, size: int, reach: int) -> Iterator[list[Job]]:
    """Batches of up to `size` jobs with one canvas, each from within `reach` neighbours."""
    filling: dict[tuple[int, int], tuple[int, list[Job]]] = {}  # With its first job's place.
    for place, job in enumerate(jobs):
        filling.setdefault(_canvas(resize, job), (place, []))[1].append(job)
        for canvas, (first, batch) in list(filling.items()):
            if len(batch) == size or place - first + 1 == reach:
                del filling[canvas]
                yield batch
    yield from (batch for _, batch in filling.values())


def predict_each(
    model: Detector, governor: Governor, stop: StopRequest, samples: Sequence[Sample]
) -> Iterator[SoftDetections]:
    """In order. Only samples of one canvas run together: more padding would change detections."""
    canvases = [_canvas(model.spec.resizing, sample.job) for sample in samples]
    found: dict[int, SoftDetections] = {}

    def run(alike: list[int]) -> dict[int, SoftDetections]:
        places = alike[: governor.pace.eval_batch]  # Running out of memory halves it.
        outputs = _predict_alike(model, governor.device, [samples[place] for place in places])
        return dict(zip(places, outputs, strict=True))

    for first, canvas in enumerate(canvases):
        if first not in found:
            stop.check()
            waiting = (place for place in range(first, len(samples)) if place not in found)
            alike = [place for place in waiting if canvases[place] == canvas]
            found |= governor.survive(partial(run, alike), Phase.EVALUATION)
        yield found.pop(first)


def predict(model: Detector, device: Device, sample: Sample) -> SoftDetections:
    """One image's detections in its original pixels."""
    return _predict_alike(model, device, [sample])[0]


def _predict_alike(model: Detector, device: Device, samples: list[Sample]) -> list[SoftDetections]:
    spec = model.spec
    with torch.no_grad(), device.autocast():
        images = upload_images(device, samples, _canvas(spec.resizing, samples[0].job))
        predictions = model.detect(images, spec.max_dets)
    # As float32, which holds any label exactly, the whole batch shares a copy to the host.
    arrays = host.fetch(
        tensor.float()
        for found in predictions
        for tensor in (found.xyxy, found.labels, found.scores, found.masks)
        if tensor is not None
    )
    results = []
    for found, sample in zip(predictions, samples, strict=True):
        warp = sample.job.warp
        width, height = map(int, warp.window[2:])
        source = np.array([width, height] * 2, np.float32)
        ratio = source / np.array([warp.width, warp.height] * 2, np.float32)
        results.append(
            SoftDetections(
                size=(width, height),
                xyxy=next(arrays) * ratio,
                labels=next(arrays).astype(np.int64),
                scores=next(arrays).astype(np.float64),
                grids=None if found.masks is None else next(arrays),
                whole_pixels=spec.whole_pixel_masks,
            )
        )
    return results


def _canvas(resize: Resize, job: Job) -> tuple[int, int]:
    return resize.canvas([(job.warp.width, job.warp.height)])
