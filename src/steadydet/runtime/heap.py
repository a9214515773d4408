"""Spend spare RAM on speed, by letting steps reuse each other's pages. Imports no torch."""

import time
from dataclasses import replace

from steadydet.core.sizes import MIB
from steadydet.memory.allocator import can_keep_freed, keep_freed, release_free_memory
from steadydet.memory.budget import Budget
from steadydet.runtime.forecast import PLANNED_SHARE, Forecast

LEAST_ROOM = 256 * MIB
_USUAL_GAPS = 0.3  # The heap's usual gaps, as a share of the activations.
_RELEASE_SECONDS = 30.0


def with_reuse_part(forecast: Forecast, ram: Budget) -> Forecast:
    """Add room for reusing pages, if gaps as large as all the activations would still fit."""
    activations = forecast.ram_parts.get("activations", 0)
    room = PLANNED_SHARE * ram.bytes - forecast.ram_bytes
    if activations <= 0 or room < max(activations, LEAST_ROOM) or not can_keep_freed():
        return forecast
    gaps = int(_USUAL_GAPS * activations)
    return replace(forecast, ram_parts=forecast.ram_parts | {"reuse": gaps})


class Heap:
    """Returns freed pages to the system after each piece of work, unless the plan has room."""

    def __init__(self, forecast: Forecast) -> None:
        gaps = forecast.ram_parts.get("reuse", 0)
        self._reuses, self._on_gpu = gaps > 0, bool(forecast.vram_parts)
        self._ceiling = forecast.ram_bytes + gaps
        self._next_release, self._keeping = 0.0, False

    def tidy(self, peak: int, *, is_roomy: bool, is_step: bool) -> None:
        """`peak` is the last work's RAM peak. With a GPU, releases are rare, as they stall it."""
        may_keep = (self._reuses and is_step) or self._on_gpu
        keeps = may_keep and is_roomy and peak <= self._ceiling
        if self._reuses:
            keep_freed(keeps)
            self._keeping = keeps
        if not keeps or time.monotonic() >= self._next_release:
            release_free_memory()
            self._next_release = time.monotonic() + _RELEASE_SECONDS

    def hand_back(self) -> None:
        """Release kept pages before work of other shapes, which would allocate on top of them."""
        if self._keeping:
            self._keeping = False
            keep_freed(False)
            release_free_memory()
