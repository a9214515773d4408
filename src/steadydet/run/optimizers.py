"""Optimizers whose state is all there from the start, and whose steps allocate nothing."""

from typing import Any

import torch
from torch import Tensor

from steadydet.config.schema import OptimizerConfig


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
