"""Move numbers between the host and the device with few waits for its queued work."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NUMBERS_AT_ONCE = 1 << 21


def send(values: Any, device: torch.device) -> Tensor:
    """`torch.tensor(values, device=...)` would wait for a GPU to finish all that is queued."""
    return torch.as_tensor(values, device="cpu").to(device, non_blocking=device.type == "cuda")


def fetch(tensors: Iterable[Tensor]) -> Iterator[np.ndarray]:
    """Tensors of one type as arrays. Small ones share a copy, and so a wait."""
    waiting: list[Tensor] = []
    for tensor in tensors:
        waiting.append(tensor)
        if sum(own.numel() for own in waiting) >= _NUMBERS_AT_ONCE:
            yield from _together(waiting)
            waiting = []
    if waiting:
        yield from _together(waiting)


def _together(tensors: list[Tensor]) -> list[np.ndarray]:
    flat = torch.cat([tensor.flatten() for tensor in tensors]).cpu().numpy()
    parts = np.split(flat, np.cumsum([tensor.numel() for tensor in tensors[:-1]], dtype=int))
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
