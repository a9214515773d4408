"""One training step: the user's batch, in whatever pieces fit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from steadydet.data.sample import Sample
from steadydet.run.devices import Device
from steadydet.run.governor import Governor, Phase
from steadydet.run.learner import Learner
from steadydet.run.stop import StopRequest


class StepResult(NamedTuple):
    losses: dict[str, float]  # Means over the batch.
    gradient_norm: float
    suspects: list[Sample]  # If there are any, the step was not finite and changed nothing.


def backward_pass(
    learner: Learner, device: Device, samples: Sequence[Sample], canvas: tuple[int, int], batch: int
) -> dict[str, torch.Tensor]:
    """Add one micro-batch's share of the batch's gradient."""
    images = device.upload(samples, canvas)
    targets = [device.upload_targets(sample) for sample in samples]
    with device.autocast():
        losses = {
            name: loss / batch for name, loss in learner.model.losses(images, targets).items()
        }
    learner.backward(torch.stack(list(losses.values())).sum())
    return {name: loss.detach() for name, loss in losses.items()}


def train_step(
    learner: Learner,
    governor: Governor,
    samples: list[Sample],
    canvas: tuple[int, int],
    rate_factor: float,
    stop: StopRequest,
) -> StepResult:
    """An image that could not be decoded adds nothing, and the others keep their weight."""
    readable = [sample for sample in samples if sample.fault is None]
    if not readable:
        return StepResult({}, 0.0, [])

    def gradients() -> StepResult:
        learner.zero_gradients()
        size = governor.pace.micro_batch
        pieces = [readable[start : start + size] for start in range(0, len(readable), size)]
        queued = []
        for piece in pieces:
            stop.check()
            queued.append(backward_pass(learner, governor.device, piece, canvas, len(samples)))
        rows = torch.stack([torch.stack(list(losses.values())) for losses in queued]).tolist()
        suspects = [
            sample
            for piece, row in zip(pieces, rows, strict=True)
            if not math.isfinite(sum(row))
            for sample in piece
        ]
        totals = {name: sum(row[n] for row in rows) for n, name in enumerate(queued[0])}
        return StepResult(totals, learner.finish_gradients(), suspects)

    first_scale = learner.loss_scale
    while not (result := governor.survive(gradients, Phase.STEP)).suspects:
        if math.isfinite(result.gradient_norm):
            governor.survive(lambda: learner.update(rate_factor), Phase.UPDATE)
            break
        if learner.loss_scale <= 1:  # So the scale was not the cause.
            learner.loss_scale = first_scale
            return result._replace(suspects=readable)
        learner.loss_scale /= 2  # float16 gradients overflowed.
    return result
