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
    """torchvision's, folded once into a scale and a shift in the input's precision.

    They are not folded on into the convolution. Backward would then keep a second copy of its
    weights, and on CUDA torch adds a convolution's bias in a pass of its own anyway.
    """

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__(channels, eps)
        self._folded: dict[torch.dtype, tuple[Tensor, Tensor]] = {}
        self._folded_from: list[tuple[int, int]] = []

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting() and x.dtype == torch.float32:  # Runtimes fold this form.
            statistics = self.running_mean, self.running_var, self.weight, self.bias
            return functional.batch_norm(x, *statistics, eps=self.eps)
        # Neither a traced tensor nor one made in inference mode has a version to check.
        is_untracked = torch.compiler.is_compiling() or self.weight.is_inference()
        scale, shift = self._fold(x.dtype) if is_untracked else self._folded_once(x.dtype)
        return torch.addcmul(shift, x, scale)

    def _folded_once(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        # Loading weights raises a tensor's version, and moving the model changes its address.
        sources = [(tensor.data_ptr(), tensor._version) for tensor in self._buffers.values()]
        if sources != self._folded_from:
            self._folded, self._folded_from = {}, sources
        if dtype not in self._folded:
            self._folded[dtype] = self._fold(dtype)
        return self._folded[dtype]

    def _fold(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        shift = self.bias - self.running_mean * scale
        return scale.to(dtype)[:, None, None], shift.to(dtype)[:, None, None]


class LiveNorm(nn.Module):
    """Batch norm, by the micro-batch's own statistics whenever gradients are on.

    It only writes them to `latest`, and `LiveStatistics` does the rest. So a probe, a step that
    is redone or skipped, and a recomputed activation all leave the running statistics alone.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight, self.bias = (nn.Parameter(torch.full((channels,), x)) for x in (1.0, 0.0))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
        self.latest: tuple[Tensor | None, Tensor | None] = None, None  # A mean and a variance.

    def forward(self, x: Tensor) -> Tensor:
        is_live = torch.is_grad_enabled()
        mean, var = self.latest if is_live else (self.running_mean, self.running_var)
        return functional.batch_norm(x, mean, var, self.weight, self.bias, is_live, 1.0, self.eps)


class LiveStatistics:
    """Moves the running statistics of all of a model's live norms once a step, in a few kernels."""

    def __init__(self, norms: list[LiveNorm], tally: Tensor) -> None:
        """`tally` gets the sums over images of every mean and variance, then the image count."""
        self._norms, self._sums, self._images = norms, tally[:-1], tally[-1]
        self._latest = torch.zeros_like(self._sums)
        sizes = [len(norm.weight) for norm in norms for _ in ("mean", "variance")]
        self._parts, latest = list(self._sums.split(sizes)), self._latest.split(sizes)
        for norm, mean, var in zip(norms, latest[::2], latest[1::2], strict=True):
            norm.latest = mean, var

    @staticmethod
    def tally_size(norms: list[LiveNorm]) -> int:
        return 2 * sum(len(norm.weight) for norm in norms) + 1

    def forget_latest(self) -> None:
        """The kernel multiplies the old value by zero, which would keep a NaN for good."""
        self._latest.zero_()

    def add_latest(self, images: int) -> None:
        self._sums.add_(self._latest, alpha=images)
        self._images.add_(images)

    def settle(self) -> None:
        """Allocates nothing, so it cannot fail half way."""
        self._sums.div_(self._images)
        running = [part for norm in self._norms for part in (norm.running_mean, norm.running_var)]
        torch._foreach_lerp_(running, self._parts, _MOMENTUM)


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
    """Each new layer takes the old one's values, and its epsilon unless `eps` is given."""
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
