"""Run the model on samples, as many at once as the plan allows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from steadydet.core.geometry.paste import SoftDetections
from steadydet.core.geometry.resize import Resize
from steadydet.data.dataset import Split
from steadydet.data.loading.sample import Sample, SamplePlan
from steadydet.engine.upload import upload_images
from steadydet.models import host
from steadydet.models.detector import Detector
from steadydet.runtime.devices import Device
from steadydet.runtime.governor import Governor, Phase
from steadydet.runtime.stop import StopRequest
from steadydet.runtime.unreadable import UnreadableImages


class EvaluationContext(NamedTuple):
    """A model that is ready to detect, for evaluation or for prediction."""

    model: Detector
    governor: Governor
    unreadable: UnreadableImages
    stop: StopRequest
    spare_ram: Callable[[], int] = lambda: 0  # Bytes for batching tiles and for decoding ahead.

    def skip_unreadable(self, split: Split, image: int, fault: str) -> SoftDetections:
        """Report an image that failed to decode, and return the empty result that it scores as."""
        self.unreadable.note(split, image, fault, "its objects count as missed")
        return SoftDetections.nothing(split.size(image))


def by_canvas(
    plans: Iterable[SamplePlan], resize: Resize, size: int, reach: int
) -> Iterator[list[SamplePlan]]:
    """Batches of up to `size` plans that share a canvas and lie within `reach` of each other."""
    filling: dict[tuple[int, int], tuple[int, list[SamplePlan]]] = {}  # First index, and batch.
    for index, plan in enumerate(plans):
        filling.setdefault(resize.canvas([plan.size]), (index, []))[1].append(plan)
        for canvas, (first, batch) in list(filling.items()):
            if len(batch) == size or index - first + 1 == reach:
                del filling[canvas]
                yield batch
    yield from (batch for _, batch in filling.values())


def predict_each(context: EvaluationContext, samples: Sequence[Sample]) -> Iterator[SoftDetections]:
    """Yields in order. A batch shares one canvas, since more padding would change detections."""
    model, governor = context.model, context.governor
    canvases = [model.spec.resizing.canvas([sample.plan.size]) for sample in samples]
    results: dict[int, SoftDetections] = {}

    def run(alike: list[int]) -> dict[int, SoftDetections]:
        batch = alike[: governor.pace.eval_batch]  # A retry after running out of memory gets half.
        outputs = predict_batch(model, governor.device, [samples[index] for index in batch])
        return dict(zip(batch, outputs, strict=True))

    for first, canvas in enumerate(canvases):
        if first not in results:
            context.stop.check()
            waiting = (index for index in range(first, len(samples)) if index not in results)
            alike = [index for index in waiting if canvases[index] == canvas]
            results |= governor.survive(partial(run, alike), Phase.EVALUATION)
        yield results.pop(first)


def predict_batch(model: Detector, device: Device, samples: list[Sample]) -> list[SoftDetections]:
    """The detections of samples that share a canvas, each in its image's original pixels."""
    spec = model.spec
    with torch.no_grad(), device.autocast():
        images = upload_images(device, samples, spec.resizing.canvas([samples[0].plan.size]))
        predictions = model.detect(images, spec.max_dets)
    # float32 holds any label exactly, and one type lets the whole batch share a copy to the host.
    arrays = host.fetch(
        tensor.float()
        for prediction in predictions
        for tensor in (prediction.xyxy, prediction.labels, prediction.scores, prediction.masks)
        if tensor is not None
    )
    results = []
    for prediction, sample in zip(predictions, samples, strict=True):
        warp = sample.plan.first.warp
        width, height = map(int, warp.window[2:])
        source = np.array([width, height] * 2, np.float32)
        ratio = source / np.array(warp.size * 2, np.float32)
        results.append(
            SoftDetections(
                size=(width, height),
                xyxy=next(arrays) * ratio,
                labels=next(arrays).astype(np.int64),
                scores=next(arrays).astype(np.float64),
                grids=None if prediction.masks is None else next(arrays),
                whole_pixels=spec.whole_pixel_masks,
                on_corners=bool(spec.tensorflow),
            )
        )
    return results
