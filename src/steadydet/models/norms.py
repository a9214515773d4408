"""Norm layers. All but `LiveNorm` treat each image alone, so splitting a batch changes nothing."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d

from steadydet.models.spec import Norm

_MOMENTUM = 0.1
_DETRS_OWN = "DetrFrozenBatchNorm2d"


class FrozenNorm(FrozenBatchNorm2d):  # type: ignore[misc]
    """torchvision's, but in one pass and in the input's precision."""

    def forward(self, x: Tensor) -> Tensor:
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        shift = self.bias - self.running_mean * scale
        return torch.addcmul(shift.to(x.dtype)[:, None, None], x, scale.to(x.dtype)[:, None, None])


class LiveNorm(nn.Module):
    """Batch norm, by the micro-batch's own statistics whenever gradients are on.

    It only adds them to `tally`, which the optimizer step settles. So a probe, a step that is
    redone or skipped, and a recomputed activation all leave the running statistics alone.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight, self.bias = (nn.Parameter(torch.full((channels,), x)) for x in (1.0, 0.0))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
        self.tally: Tensor | None = None  # Sums over images of the mean, the variance, and 1.

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            statistics = self.running_mean, self.running_var
            return functional.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)
        mean, var, one = (torch.ones_like(self.running_mean) for _ in range(3))
        y = functional.batch_norm(x, mean, var, self.weight, self.bias, True, 1.0, self.eps)
        if self.tally is not None:
            self.tally.add_(torch.stack([mean, var, one]), alpha=len(x))
        return y

    def settle(self) -> None:
        """Allocates nothing, so it cannot fail half way."""
        assert self.tally is not None
        mean, var, images = self.tally
        self.running_mean.lerp_(mean.div_(images), _MOMENTUM)
        self.running_var.lerp_(var.div_(images), _MOMENTUM)


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu:
            return super().forward(input)
        # CUDA's autocast would copy the input to float32, and keep that. The kernel sums in it.
        with torch.autocast(input.device.type, enabled=False):
            weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
            return functional.group_norm(input, self.num_groups, weight, bias, self.eps)


def group_norm(channels: int) -> nn.GroupNorm:
    return GroupNorm(math.gcd(channels, max(min(32, channels // 8), 1)), channels)


def widen_groups(model: nn.Module, least: int) -> None:
    """A CPU normalises groups of 16 channels, a whole vector, three times as fast as of 8."""
    for norm in model.modules():
        if isinstance(norm, GroupNorm):
            counts = range(min(norm.num_channels // least, norm.num_groups), 0, -1)
            norm.num_groups = next((n for n in counts if norm.num_channels % n == 0), 1)


def norm_layer(kind: Norm, eps: float | None) -> Callable[[int], nn.Module] | None:
    if kind == "frozen":
        return FrozenNorm if eps is None else partial(FrozenNorm, eps=eps)
    return group_norm if kind == "group" else None


def replace_batch_norms(
    module: nn.Module, kind: Norm, eps: float | None, *, keep_names: bool = False
) -> None:
    """Each layer keeps its values, and its own epsilon unless `eps` is given."""
    for name, child in module.named_children():
        if not (isinstance(child, nn.BatchNorm2d) or type(child).__name__ == _DETRS_OWN):
            replace_batch_norms(child, kind, eps, keep_names=keep_names)
            continue
        channels = len(child.get_buffer("running_mean"))
        norm: nn.Module = group_norm(channels)
        if kind in ("frozen", "live"):
            own_eps = getattr(child, "eps", 1e-5) if eps is None else eps
            norm = (FrozenNorm if kind == "frozen" else LiveNorm)(channels, own_eps)
        norm.load_state_dict(child.state_dict(), strict=False)
        activation = getattr(child, "act", None)  # timm often joins the two in one layer.
        if isinstance(activation, nn.Module) and keep_names:
            norm.register_forward_hook(partial(_activated, activation))
        elif isinstance(activation, nn.Module):
            norm = nn.Sequential(norm, activation)
        setattr(module, name, norm)


def _activated(activation: nn.Module, norm: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return activation(output)
