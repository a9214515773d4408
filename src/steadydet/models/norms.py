"""Norm layers that treat each image alone, so that splitting a batch changes nothing."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from steadydet.models.spec import Norm


class FrozenNorm(FrozenBatchNorm2d):  # type: ignore[misc]
    """torchvision's, but in one pass and in the input's precision."""

    def forward(self, x: Tensor) -> Tensor:
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        shift = self.bias - self.running_mean * scale
        return torch.addcmul(shift.to(x.dtype)[:, None, None], x, scale.to(x.dtype)[:, None, None])


def group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(channels, max(min(32, channels // 8), 1)), channels)


def norm_layer(kind: Norm, eps: float | None) -> Callable[[int], nn.Module] | None:
    if kind == "frozen":
        return FrozenNorm if eps is None else partial(FrozenNorm, eps=eps)
    return group_norm if kind == "group" else None


def replace_batch_norms(module: nn.Module, kind: Norm, eps: float | None) -> None:
    """Each layer keeps its values, and its own epsilon unless `eps` is given."""
    for name, child in module.named_children():
        if not isinstance(child, nn.BatchNorm2d):
            replace_batch_norms(child, kind, eps)
            continue
        norm: nn.Module = group_norm(child.num_features)
        if kind == "frozen":
            norm = FrozenNorm(child.num_features, child.eps if eps is None else eps)
        norm.load_state_dict(child.state_dict(), strict=False)
        if isinstance(activation := getattr(child, "act", None), nn.Module):
            norm = nn.Sequential(norm, activation)  # timm often joins the two in one layer.
        setattr(module, name, norm)
