"""Optimizers that allocate all their state at the start, and nothing during a step."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from steadydet.config.schema import OptimizerConfig
from steadydet.core.errors import InputError, brief
from steadydet.core.reporter import Reporter
from steadydet.core.sizes import round_up
from steadydet.models.detector import Detector

ALIGNMENT = 16  # In elements. Vectorised kernels need each tensor to start at a multiple.
_SCRATCH_NUMBERS = 1 << 21


def parameter_groups(
    model: Detector, settings: OptimizerConfig
) -> Iterator[tuple[list[Tensor], float, float]]:
    """Yields each group of trained parameters, with its learning rate and its weight decay."""
    assert settings.lr and settings.backbone_lr_factor and settings.weight_decay is not None
    backbone, groups = set(model.backbone_parameters()), dict[tuple[float, float], list[Tensor]]()
    for name, parameter in _trained(model):
        factor, decay = 1.0, settings.weight_decay
        if settings.groups is None:
            if parameter in backbone:
                factor = settings.backbone_lr_factor * model.backbone_rate(name)
            decay *= parameter.ndim > 1
        elif matches := [group for group in settings.groups if re.search(group.pattern, name)]:
            if len(matches) > 1:
                raise InputError(
                    f"optimizer.groups: both {brief(matches[0].pattern)} and "
                    f"{brief(matches[1].pattern)} match {name}. Narrow one of them."
                )
            factor = matches[0].lr_factor
            decay = decay if matches[0].weight_decay is None else matches[0].weight_decay
        groups.setdefault((factor, decay), []).append(parameter)
    for (factor, decay), members in groups.items():
        yield members, settings.lr * factor, decay


def report_idle_groups(model: Detector, settings: OptimizerConfig, reporter: Reporter) -> None:
    names = [name for name, _ in _trained(model)] if settings.groups else []
    for group in settings.groups or ():
        if not any(re.search(group.pattern, name) for name in names):
            reporter.note(f"optimizer.groups: {brief(group.pattern)} matches no trained parameter.")


def _trained(model: Detector) -> list[tuple[str, Tensor]]:
    named = model.named_parameters()
    return [
        (model.pattern_name(name), parameter)
        for name, parameter in named
        if parameter.requires_grad
    ]


def make_optimizer(
    settings: OptimizerConfig, members: list[Tensor], rate: float, decay: float
) -> torch.optim.Optimizer:
    momentum = settings.momentum
    groups = [{"params": members, "lr": rate, "initial_lr": rate, "weight_decay": decay}]
    optimizer: torch.optim.Optimizer
    # Fused kernels need no temporary copies of the weights.
    if settings.name == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=momentum, fused=True)
        buffers = {"momentum_buffer": 0.0} if momentum else {}
    elif settings.name == "rmsprop":
        optimizer = _RmsProp(groups, settings)
        buffers = {"square_avg": 1.0, "momentum_buffer": 0.0}
    else:
        kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
        betas = (momentum, settings.square_decay or 0.999)
        optimizer = kind(groups, betas=betas, eps=settings.eps or 1e-8, fused=True)
        buffers = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
    for parameter in members:
        state = {name: torch.full_like(parameter, start) for name, start in buffers.items()}
        optimizer.state[parameter] = state | {"step": parameter.new_zeros(())}
    return optimizer


class _RmsProp(torch.optim.Optimizer):
    """RMSProp as in TensorFlow: epsilon is under the root, and the rate is inside the momentum."""

    def __init__(self, groups: list[dict[str, Any]], settings: OptimizerConfig) -> None:
        super().__init__(groups, {})
        self._momentum, self._decay = settings.momentum, settings.square_decay or 0.9
        self._eps = settings.eps or 1.0
        self._buckets = _buckets_with_scratch(groups[0]["params"])

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for parameters, roots in self._buckets:
            gradients: Any = [parameter.grad for parameter in parameters]
            squares, motions = (
                [self.state[parameter][name] for parameter in parameters]
                for name in ("square_avg", "momentum_buffer")
            )
            torch._foreach_add_(gradients, parameters, alpha=group["weight_decay"])
            torch._foreach_mul_(squares, self._decay)
            torch._foreach_addcmul_(squares, gradients, gradients, 1 - self._decay)
            torch._foreach_copy_(roots, squares)
            torch._foreach_add_(roots, self._eps)
            torch._foreach_sqrt_(roots)
            torch._foreach_mul_(motions, self._momentum)
            torch._foreach_addcdiv_(motions, gradients, roots, group["lr"])
            torch._foreach_sub_(parameters, motions)


def _buckets_with_scratch(parameters: list[Tensor]) -> list[tuple[list[Tensor], list[Tensor]]]:
    """Give each parameter a scratch tensor, in buckets that take turns to use one small buffer."""
    sizes = [round_up(parameter.numel(), ALIGNMENT) for parameter in parameters]
    scratch = parameters[0].new_empty(max(*sizes, min(sum(sizes), _SCRATCH_NUMBERS)))
    buckets: list[tuple[list[Tensor], list[Tensor]]] = []
    used = len(scratch)
    for parameter, size in zip(parameters, sizes, strict=True):
        if used + size > len(scratch):
            buckets.append(([], []))
            used = 0
        buckets[-1][0].append(parameter)
        buckets[-1][1].append(scratch.as_strided(parameter.shape, parameter.stride(), used))
        used += size
    return buckets
