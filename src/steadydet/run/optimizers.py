"""Optimizers whose state is all there from the start, and whose steps allocate nothing."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from steadydet.config.schema import OptimizerConfig
from steadydet.core.errors import InputError, brief
from steadydet.core.problems import Say
from steadydet.models.detector import Detector


def parameter_groups(
    model: Detector, settings: OptimizerConfig
) -> Iterator[tuple[list[Tensor], float, float]]:
    """The trained parameters, with their rate and their weight decay."""
    assert settings.lr and settings.backbone_lr_factor and settings.weight_decay is not None
    backbone, groups = set(model.backbone_parameters()), dict[tuple[float, float], list[Tensor]]()
    for name, parameter in _trained(model):
        factor, decay = 1.0, settings.weight_decay
        if settings.groups is None:
            factor = settings.backbone_lr_factor if parameter in backbone else 1.0
            decay *= parameter.ndim > 1
        elif found := [group for group in settings.groups if re.search(group.pattern, name)]:
            if len(found) > 1:
                raise InputError(
                    f"optimizer.groups: both {brief(found[0].pattern)} and "
                    f"{brief(found[1].pattern)} match {name}. Narrow one of them."
                )
            factor = found[0].lr_factor
            decay = decay if found[0].weight_decay is None else found[0].weight_decay
        groups.setdefault((factor, decay), []).append(parameter)
    for (factor, decay), members in groups.items():
        yield members, settings.lr * factor, decay


def report_idle_groups(model: Detector, settings: OptimizerConfig, say: Say) -> None:
    names = [name for name, _ in _trained(model)] if settings.groups else []
    for group in settings.groups or ():
        if not any(re.search(group.pattern, name) for name in names):
            say(f"optimizer.groups: {brief(group.pattern)} matches no trained parameter.")


def _trained(model: Detector) -> list[tuple[str, Tensor]]:
    named = model.named_parameters()
    return [(model.pattern_name(name), own) for name, own in named if own.requires_grad]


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
    """TensorFlow's: epsilon is under the root, and the rate is inside the momentum."""

    def __init__(self, groups: list[dict[str, Any]], settings: OptimizerConfig) -> None:
        super().__init__(groups, {})
        self._momentum, self._decay = settings.momentum, settings.square_decay or 0.9
        self._eps = settings.eps or 1.0
        self._scratch = torch.empty_like(max(groups[0]["params"], key=torch.numel)).flatten()

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for parameter in group["params"]:
            squares, motion = (self.state[parameter][k] for k in ("square_avg", "momentum_buffer"))
            gradient = parameter.grad.add_(parameter, alpha=group["weight_decay"])
            squares.mul_(self._decay).addcmul_(gradient, gradient, value=1 - self._decay)
            root = self._scratch[: parameter.numel()].view_as(parameter)
            torch.add(squares, self._eps, out=root).sqrt_()
            parameter.sub_(motion.mul_(self._momentum).addcdiv_(gradient, root, value=group["lr"]))
