"""Move numbers between the host and the device with few waits for its queued work."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_NUMBERS_AT_ONCE = 1 << 21


def send(values: np.ndarray, device: torch.device) -> Tensor:
    """`torch.tensor(values, device=...)` would wait for a GPU to finish all that is queued."""
    tensor, is_cuda = torch.from_numpy(values), device.type == "cuda"
    with suppress(RuntimeError):  # Where pinned memory is refused, ordinary memory will do.
        tensor = tensor.pin_memory() if is_cuda else tensor
    return tensor.to(device, non_blocking=is_cuda)


class PendingCount:
    """A number on its way to the host.

    Reading it waits only for the work that was queued before this object was made. A GPU stays
    busy with whatever has been queued since.
    """

    def __init__(self, count: Tensor) -> None:
        self._copy = count.to("cpu", non_blocking=count.is_cuda)
        self._copied = (
            torch.cuda.current_stream(count.device).record_event() if count.is_cuda else None
        )

    def read(self) -> int:
        if self._copied:
            self._copied.synchronize()
        return int(self._copy)


def fetch(tensors: Iterable[Tensor]) -> Iterator[np.ndarray]:
    """Tensors of one type as arrays. Small ones share a copy, and so a wait."""
    waiting: list[Tensor] = []
    for tensor in tensors:
        waiting.append(tensor)
        if sum(member.numel() for member in waiting) >= _NUMBERS_AT_ONCE:
            yield from _together(waiting)
            waiting = []
    if waiting:
        yield from _together(waiting)


def _together(tensors: list[Tensor]) -> list[np.ndarray]:
    flat = torch.cat([tensor.flatten() for tensor in tensors]).cpu().numpy()
    parts = np.split(flat, np.cumsum([tensor.numel() for tensor in tensors[:-1]], dtype=int))
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
