"""A model with all that training adds to it: gradients, optimizer state, EMA and loss scale.

This state is allocated at the start and updated in place, so its size never changes.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from steadydet.config.schema import OptimizerConfig
from steadydet.core.sizes import round_up
from steadydet.engine.optimizers import ALIGNMENT, make_optimizer, parameter_groups
from steadydet.models.detector import Detector
from steadydet.models.norms import LiveNorm, LiveStatistics
from steadydet.runtime.devices import Device

_FIRST_LOSS_SCALE = 2.0**14
_UPDATES_PER_DOUBLING = 2000


class Learner:
    def __init__(self, model: Detector, settings: OptimizerConfig, device: Device) -> None:
        self.model, self._settings = model, settings
        self._named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._parameters: list[Tensor] = list(self._named.values())
        norms = {
            name: layer for name, layer in model.named_modules() if isinstance(layer, LiveNorm)
        }
        live = list(norms.values())
        tally_size = LiveStatistics.tally_size(live)
        self.gradients, tally = _sums_in_one_buffer(self._parameters, tally_size)
        self._statistics = LiveStatistics(live, tally) if live else None
        self._averaged: dict[str, Tensor] = dict(self._named)
        for name, norm in norms.items():
            self._averaged |= dict(norm.named_buffers(name))
        self._averages = [
            tensor.detach().clone() for tensor in self._averaged.values() if settings.ema_decay
        ]
        # One optimizer for each group, so that an interrupted update knows where it stopped.
        self._optimizers = [
            make_optimizer(settings, *group) for group in parameter_groups(model, settings)
        ]
        # torch's GradScaler is not used: it keeps state within a step, so it cannot redo one.
        self._scales_loss = device.precision == "fp16"
        self.loss_scale = _FIRST_LOSS_SCALE if self._scales_loss else 1.0
        self.updates = self._update_parts_done = 0

    @property
    def mid_update(self) -> bool:
        """Whether only some weights have this step's update. If so, they must not be saved."""
        return self._update_parts_done > 0

    def zero_gradients(self) -> None:
        self.gradients.zero_()
        if self._statistics:
            self._statistics.forget_latest()

    def backward(self, loss: Tensor, images: int) -> None:
        """Add the gradient of a micro-batch. `images` is the number of its images."""
        loss = loss * self.loss_scale
        if loss.is_cpu or self.model.frugal:  # `backward` frees each gradient once it is added.
            loss.backward()
        else:
            add_gradients([loss], None, self._parameters)
        if self._statistics:
            self._statistics.add_latest(images)

    def gradient_norm(self) -> Tensor:
        """The norm of the gradients, still multiplied by the loss scale."""
        return nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])

    def finish_gradients(self, scaled_norm: float) -> float:
        """Undo the loss scale and clip, given `gradient_norm`. Returns the norm before clipping."""
        norm = scaled_norm / self.loss_scale
        limit = self._settings.clip_norm
        factor = (limit / norm if 0 < limit < norm else 1.0) / self.loss_scale
        if factor != 1:
            self.gradients.mul_(factor)
        return norm

    def update(self, rate_factor: float) -> None:
        """Apply the gradients. After an out-of-memory error, a second call finishes the job."""
        for optimizer in self._optimizers[self._update_parts_done :]:
            (group,) = optimizer.param_groups
            group["lr"] = group["initial_lr"] * rate_factor
            try:
                optimizer.step()
            except BaseException:
                self._set_step_counts(optimizer)
                raise
            self._update_parts_done += 1
        if self._statistics and self._update_parts_done == len(self._optimizers):
            self._statistics.settle()
            self._update_parts_done += 1
        if self._averages:
            with torch.no_grad():
                torch._foreach_lerp_(self._averages, [*self._averaged.values()], 1 - self._decay())
        self.updates, self._update_parts_done = self.updates + 1, 0
        if self._scales_loss and self.updates % _UPDATES_PER_DOUBLING == 0:
            self.loss_scale *= 2

    @contextmanager
    def averaged(self) -> Iterator[Detector]:
        """The model with its EMA weights, where EMA is on. Nothing is copied."""
        self._swap_averages()
        try:
            yield self.model
        finally:
            self._swap_averages()

    def state_tensors(self) -> dict[str, Tensor]:
        """The tensors that resuming needs beside the EMA model. Copy into them to restore them."""
        raw = self._averaged if self._averages else {}
        tensors = {f"weights/{name}": tensor.detach() for name, tensor in raw.items()}
        states = {p: s for optimizer in self._optimizers for p, s in optimizer.state.items()}
        for name, parameter in self._named.items():
            tensors |= {f"{k}/{name}": v for k, v in states[parameter].items() if k != "step"}
        return tensors

    def state_numbers(self) -> dict[str, Any]:
        scale = self.loss_scale if self._scales_loss else None
        return {"updates": self.updates, "loss_scale": scale}

    def restore_numbers(self, numbers: dict[str, Any]) -> None:
        self.updates = numbers["updates"]
        if self._scales_loss and numbers["loss_scale"]:
            self.loss_scale = numbers["loss_scale"]
        for optimizer in self._optimizers:
            self._set_step_counts(optimizer)

    def state_bytes(self) -> int:
        """The size of the gradients, the optimizer's state and the EMA weights."""
        tensors = [*self._parameters, *self.state_tensors().values()]
        return sum(tensor.nbytes for tensor in tensors)

    def _decay(self) -> float:
        """The EMA decay starts low, or the average would stay close to the starting weights."""
        decay, warmup = self._settings.ema_decay, self._settings.ema_warmup
        if warmup is None:
            return min(decay, (1 + self.updates) / (10 + self.updates))
        return decay * (1 - math.exp(-(self.updates + 1) / warmup)) if warmup else decay

    def _set_step_counts(self, optimizer: torch.optim.Optimizer) -> None:
        for state in optimizer.state.values():
            state["step"].fill_(self.updates)

    def _swap_averages(self) -> None:
        for index, tensor in enumerate(self._averaged.values() if self._averages else ()):
            self._averages[index], tensor.data = tensor.data, self._averages[index]


def add_gradients(
    outputs: Sequence[Tensor], upstream: Sequence[Tensor] | None, parameters: Sequence[Tensor]
) -> None:
    """Like `backward`, but adds the gradients with a few kernels instead of one per parameter."""
    gradients = torch.autograd.grad(outputs, parameters, upstream, allow_unused=True)
    sums, addends = [], []
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is None or (total := parameter.grad) is None:
            continue
        if gradient.stride() == total.stride() or (
            gradient.is_contiguous() and total.is_contiguous()
        ):
            sums.append(total)
            addends.append(gradient)
        else:  # One pair with different strides would make `foreach` use a kernel for every pair.
            total.add_(gradient)
    if sums:
        torch._foreach_add_(sums, addends)


def _sums_in_one_buffer(parameters: list[Tensor], tally_size: int) -> tuple[Tensor, Tensor]:
    """Put every gradient in one buffer. Returns it, and its tail for `LiveStatistics`' tally.

    Ranks can then sum everything in one call, with no copy. The tally is only used as a ratio, so
    it does no harm that clipping scales it along with the gradients.
    """
    sizes = [round_up(parameter.numel(), ALIGNMENT) for parameter in parameters]
    buffer = parameters[0].new_zeros(sum(sizes) + tally_size)
    *parts, tally = buffer.split([*sizes, tally_size])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.grad = part.as_strided(parameter.shape, parameter.stride())
    return buffer, tally
