"""Run the worst case once and measure it: the largest shape with the most objects."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from steadydet.data.loading.sample import Sample, SamplePlan
from steadydet.data.loading.targets import MASK_GRID, Targets
from steadydet.engine.learner import Learner
from steadydet.engine.step import backward_pass
from steadydet.engine.upload import upload_images, upload_labelled
from steadydet.models.detector import Detector
from steadydet.runtime.devices import Device
from steadydet.runtime.out_of_memory import Exhausted, attempt
from steadydet.runtime.workplace import Workplace

_SMALL_CANVAS = (64, 64)
_REPEAT_UNDER_SECONDS = 4.0
_REPEAT_UNDER_SHARE = 0.85


class Reading(NamedTuple):
    """The peak memory of the whole process during a probe, and the probe's time."""

    ram: int
    vram: int
    seconds: float


def probe_training(
    learner: Learner, place: Workplace, canvas: tuple[int, int], objects: int, micro_batch: int
) -> Reading:
    """Raises `Exhausted` if the pass does not fit. The weights are not changed."""
    return _measure(place, trial_pass(learner, place.device, canvas, objects, micro_batch))


def trial_pass(
    learner: Learner, device: Device, canvas: tuple[int, int], objects: int, micro_batch: int
) -> Callable[[], object]:
    """Returns a function that runs a pass on made-up images, each with at least `objects`."""
    model = learner.model
    sample = _worst_sample(canvas, max(objects, model.saturating_objects()), model.spec.masks)
    # Dividing by the loss scale undoes it, so that float16 gradients do not overflow.
    divisor, samples = round(learner.loss_scale), [sample] * micro_batch
    return lambda: backward_pass(
        learner, device, *upload_labelled(device, samples, canvas), divisor
    )


def warm_up(learner: Learner, place: Workplace, canvases: Iterable[tuple[int, int]]) -> None:
    """Run each shape once, so that later probes measure the kernel caches at their full size."""
    with suppress(Exhausted):
        for canvas in canvases:
            place.guarded(trial_pass(learner, place.device, canvas, 1, 1))


def probe_evaluation(
    model: Detector, place: Workplace, canvas: tuple[int, int], count: int = 1
) -> Reading:
    """Detect in `count` images at once. The reading's seconds are for one image."""
    samples = [_worst_sample(canvas, 0, masks=False)] * count

    def detect() -> None:
        with torch.no_grad(), place.device.autocast():
            images = upload_images(place.device, samples, canvas)
            model.detect(images, model.spec.max_dets, worst_case=True)

    reading = _measure(place, detect)
    return reading._replace(seconds=reading.seconds / count)


def gives_finite_losses(model: Detector, device: Device) -> bool:
    """Test the weights on a made-up image. Even finite weights can make the loss overflow."""
    sample = _worst_sample(_SMALL_CANVAS, 1, model.spec.masks)
    with torch.no_grad(), device.autocast():
        losses = model.losses(*upload_labelled(device, [sample], _SMALL_CANVAS))
    return all(loss.isfinite() for loss in losses.values())


def _measure(place: Workplace, work: Callable[[], object]) -> Reading:
    def timed(run: Callable[[Callable[[], object]], object]) -> Reading:
        place.device.release()
        place.watch.take_recent_peak()
        place.device.take_peak_vram()
        start = time.perf_counter()
        run(work)
        place.device.synchronize()
        seconds = time.perf_counter() - start
        return Reading(place.watch.take_recent_peak(), place.device.take_peak_vram(), seconds)

    first = timed(place.guarded)
    if first.seconds > _REPEAT_UNDER_SECONDS or first.ram > _REPEAT_UNDER_SHARE * place.ram.bytes:
        return first
    # The first run also compiled kernels and paid for the guard, so its time says little.
    second = timed(attempt)
    return Reading(max(first.ram, second.ram), max(first.vram, second.vram), second.seconds)


def _worst_sample(canvas: tuple[int, int], objects: int, masks: bool) -> Sample:
    rng = np.random.default_rng(0)
    width, height = canvas
    extent = rng.uniform(0.05, 0.5, (objects, 2)) * canvas
    corner = rng.random((objects, 2)) * (canvas - extent)
    grid = MASK_GRID if masks else 0
    targets = Targets(
        xyxy=np.hstack([corner, corner + extent]).astype(np.float32),
        labels=np.zeros(objects, np.int64),
        masks=np.ones((objects, grid, grid), bool),
        has_mask=np.ones(objects, bool),
        ignored_xyxy=np.array([[0, 0, 1, 1]], np.float32),
    )
    stripes = rng.integers(0, 256, (width, 3), np.uint8)
    return Sample(SamplePlan(canvas, ()), np.broadcast_to(stripes, (height, width, 3)), targets)
