"""The focal loss, with a written-out gradient. Autograd's would hold eight times the logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from steadydet.models.scratch import items_at_once

_BYTES_PER_LOGIT = 24


def focal_loss(
    logits: Tensor, labels: Tensor, weights: Tensor, alpha: float | None, gamma: float
) -> Tensor:
    """The weighted sum over [images, anchors, classes]. A negative label means no class."""
    if alpha is None:  # Both sides weigh 1, where an alpha of 0.5 gives each a half.
        return 2 * _FocalLoss.apply(logits, labels, weights, 0.5, gamma)
    return _FocalLoss.apply(logits, labels, weights, alpha, gamma)


class _FocalLoss(torch.autograd.Function):
    """With `wrong` as the logit of the wrong answer, a term is
    softplus(wrong) * sigmoid(wrong) ** gamma.
    """

    @staticmethod
    def forward(
        context: Any, logits: Tensor, labels: Tensor, weights: Tensor, alpha: float, gamma: float
    ) -> Tensor:
        context.save_for_backward(logits, labels, weights)
        context.alpha, context.gamma = alpha, gamma
        sums = []
        for rows, is_class, wrong in _chunks(logits, labels):
            terms = functional.softplus(wrong).mul_(wrong.sigmoid_().pow_(gamma))
            terms.mul_(torch.where(is_class, alpha, 1 - alpha))
            sums.append(terms.sum(dim=2).mul_(weights[:, rows]).sum())
        return torch.stack(sums).sum()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels, weights = context.saved_tensors
        alpha, gamma = context.alpha, context.gamma
        gradient, weights = torch.empty_like(logits), weights * upstream
        for rows, is_class, wrong in _chunks(logits, labels):
            slope, chance = functional.softplus(wrong), wrong.sigmoid_()
            slope = torch.addcmul(chance, slope, 1 - chance, value=gamma).mul_(chance.pow_(gamma))
            slope.mul_(torch.where(is_class, -alpha, 1 - alpha))
            torch.mul(slope, weights[:, rows, None], out=gradient[:, rows])
        return gradient, None, None, None, None


def _chunks(logits: Tensor, labels: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some anchors' rows, which logits are of their own class, and `wrong` in float32."""
    images, anchors, classes = logits.shape
    step = items_at_once(images * classes * _BYTES_PER_LOGIT, images, logits)
    class_numbers = torch.arange(classes, device=logits.device)
    for first in range(0, anchors, step):
        rows = slice(first, first + step)
        is_class, chunk = labels[:, rows, None] == class_numbers, logits[:, rows]
        yield rows, is_class, torch.where(is_class, -chunk, chunk).float()
