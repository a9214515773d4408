"""One training step: the user's batch, in whatever pieces fit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from steadydet.data.batches import BatchPlan
from steadydet.data.sample import Sample
from steadydet.run.devices import Device
from steadydet.run.governor import Governor, Phase
from steadydet.run.learner import Learner
from steadydet.run.stop import StopRequest


class StepResult(NamedTuple):
    losses: dict[str, float]  # Means over the batch.
    gradient_norm: float
    suspects: list[str]  # If any images are named, the step was not finite and changed nothing.


def backward_pass(
    learner: Learner,
    device: Device,
    samples: Sequence[Sample],
    canvas: tuple[int, int],
    batch: int,
    batch_objects: tuple[int, ...] = (),
) -> dict[str, torch.Tensor]:
    """Add one micro-batch's share of the batch's gradient."""
    images = device.upload(samples, canvas)
    targets = [device.upload_targets(sample, batch_objects) for sample in samples]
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
    batch: BatchPlan,
    rate_factor: float,
    stop: StopRequest,
) -> StepResult:
    """`samples` is this rank's part of the batch.

    An image that could not be decoded adds nothing, and the others keep their weight. Each rank
    finishes its own gradients first, so it can redo them alone.
    """
    readable, ranks = [sample for sample in samples if sample.fault is None], governor.ranks
    counts: tuple[int, ...] = ()
    if learner.model.counts_whole_batch:
        own = [len(sample.targets.labels) if sample.targets else 0 for sample in samples]
        counts = tuple(count for part in ranks.gather(own) for count in part)

    def own_gradients() -> StepResult:
        learner.zero_gradients()
        size = governor.pace.micro_batch
        pieces = [readable[start : start + size] for start in range(0, len(readable), size)]
        queued = []
        for piece in pieces:
            stop.check()
            queued.append(
                backward_pass(
                    learner, governor.device, piece, batch.canvas, len(batch.jobs), counts
                )
            )
        if not queued:
            return StepResult({}, 0.0, [])
        rows = torch.stack([torch.stack(list(losses.values())) for losses in queued]).tolist()
        suspects = [
            str(sample.job.path)
            for piece, row in zip(pieces, rows, strict=True)
            if not math.isfinite(sum(row))
            for sample in piece
        ]
        totals = {name: sum(row[n] for row in rows) for n, name in enumerate(queued[0])}
        return StepResult(totals, 0.0, suspects)

    first_scale = learner.loss_scale
    while True:
        result = _joined(ranks.gather(governor.survive(own_gradients, Phase.STEP)))
        if result.suspects or not result.losses:
            return result
        ranks.add_up(learner.gradients)
        norm = governor.survive(learner.finish_gradients, Phase.UPDATE)
        if math.isfinite(norm):
            governor.survive(lambda: learner.update(rate_factor), Phase.UPDATE)
            return result._replace(gradient_norm=norm)
        if learner.loss_scale <= 1:  # So the scale was not the cause.
            learner.loss_scale = first_scale
            return StepResult(result.losses, norm, [str(job.path) for job in batch.jobs])
        learner.loss_scale /= 2  # float16 gradients overflowed.


def _joined(parts: list[StepResult]) -> StepResult:
    names = next((part.losses for part in parts if part.losses), {})
    totals = {name: sum(part.losses.get(name, 0.0) for part in parts) for name in names}
    return StepResult(totals, 0.0, [path for part in parts for path in part.suspects])
