"""One training step: the user's batch, split into micro-batches that fit."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from steadydet.data.loading.batches import BatchPlan
from steadydet.data.loading.sample import Sample
from steadydet.engine.feed import Feed
from steadydet.engine.learner import Learner
from steadydet.models.batch import BatchTargets, Images
from steadydet.runtime.devices import Device
from steadydet.runtime.governor import Governor, Phase
from steadydet.runtime.stop import StopRequest


class StepResult(NamedTuple):
    losses: dict[str, float]  # Means over the batch.
    gradient_norm: float
    suspects: list[str]  # If any images are named, the step was not finite and changed nothing.


class _Queued(NamedTuple):
    """A micro-batch that the device may still be working on."""

    samples: list[Sample]
    names: list[str]
    losses: Tensor


def backward_pass(
    learner: Learner, device: Device, images: Images, targets: BatchTargets, batch: int
) -> tuple[list[str], Tensor]:
    """Add one micro-batch's share of the batch's gradient. Returns its losses, and their names."""
    model = learner.model
    features = device.graphs.get(images.pixels.shape[:3], model.features)
    with device.autocast():
        named = model.losses_from(features(model.normalised(images)), images, targets)
    losses = torch.stack(list(named.values())) / batch
    learner.backward(losses.sum(), len(images.pixels))
    return list(named), losses.detach()


def train_step(
    learner: Learner,
    governor: Governor,
    samples: list[Sample],
    batch: BatchPlan,
    rate_factor: float,
    stop: StopRequest,
    feed: Feed,
) -> StepResult:
    """Learn from one batch, of which `samples` is this rank's part.

    An image that could not be decoded adds nothing, and the others keep their weight. Each rank
    finishes its gradients before they are summed, so it can retry alone. The host waits for the
    device only once, after all work is queued, to read the losses and the gradient's norm.
    """
    readable, ranks = [sample for sample in samples if sample.fault is None], governor.ranks
    counts: tuple[int, ...] = ()
    if learner.model.counts_whole_batch:
        parts = ranks.gather([sample.object_count for sample in samples])
        counts = tuple(count for part in parts for count in part)

    def queue_gradients() -> list[_Queued]:
        learner.zero_gradients()
        size, queued = governor.pace.micro_batch, []
        for start in range(0, len(readable), size):
            stop.check()
            piece = readable[start : start + size]
            images, targets = feed.upload(piece, batch.canvas)
            targets = replace(targets, batch_objects=counts)
            losses = backward_pass(learner, governor.device, images, targets, len(batch.members))
            queued.append(_Queued(piece, *losses))
        return queued

    first_scale = learner.loss_scale
    while True:
        queued = governor.survive(queue_gradients, Phase.STEP)
        ranks.gather(None)  # Gathering notices a lost rank at once, while `add_up` would hang.
        ranks.add_up(learner.gradients)
        figures = governor.survive(partial(_figures, learner, queued), Phase.UPDATE)
        feed.send_ahead()
        scaled_norm, *values = figures.tolist()
        result = _joined(ranks.gather(_result_of(queued, values)))
        if result.suspects or not result.losses:
            return result
        norm = learner.finish_gradients(scaled_norm)
        if math.isfinite(norm):
            governor.survive(lambda: learner.update(rate_factor), Phase.UPDATE)
            return result._replace(gradient_norm=norm)
        if learner.loss_scale <= 1:  # The loss scale is used up, so it was not the cause.
            learner.loss_scale = first_scale
            return StepResult(result.losses, norm, [str(plan.first.path) for plan in batch.members])
        learner.loss_scale /= 2  # float16 gradients overflowed.


def _figures(learner: Learner, queued: list[_Queued]) -> Tensor:
    """The gradient's norm, then each micro-batch's losses, joined so that one copy reads them."""
    return torch.cat([learner.gradient_norm()[None], *(piece.losses for piece in queued)])


def _result_of(queued: list[_Queued], values: list[float]) -> StepResult:
    parts, remaining = [], iter(values)
    for piece in queued:
        losses = {name: next(remaining) for name in piece.names}
        suspects = [] if math.isfinite(sum(losses.values())) else piece.samples
        parts.append(StepResult(losses, 0.0, [str(sample.plan.first.path) for sample in suspects]))
    return _joined(parts)


def _joined(parts: list[StepResult]) -> StepResult:
    names = next((part.losses for part in parts if part.losses), {})
    totals = {name: sum(part.losses.get(name, 0.0) for part in parts) for name in names}
    return StepResult(totals, 0.0, [path for part in parts for path in part.suspects])
