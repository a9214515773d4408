"""The RAM budget: the user's, or a safe share of what is really available."""

import os
from typing import NamedTuple

import psutil

from steadydet.core.reporter import Reporter
from steadydet.core.sizes import format_bytes
from steadydet.memory.machine import tightest_limit
from steadydet.memory.usage import held_bytes, process_bytes

_DEFAULT_SHARE = 0.8  # The rest is for libraries, the page cache and other programs.
_LARGEST_SHARE = 0.97


class Budget(NamedTuple):
    """One process's part. The ranks on a machine share what their launcher leaves."""

    bytes: int
    origin: str  # What sets it: "--ram", or the name of a limit.
    total: int  # For the machine.
    ranks: int = 1
    launcher_bytes: int = 0

    def for_machine(self, parts: dict[str, int]) -> dict[str, int]:
        """From one rank's parts."""
        launcher = {"torchrun": self.launcher_bytes} if self.launcher_bytes else {}
        return {name: size * self.ranks for name, size in parts.items()} | launcher


def ram_budget(requested: int | None, reporter: Reporter, ranks: int = 1) -> Budget:
    limit, launcher = tightest_limit(), _launcher_bytes()
    available = limit.free + ranks * held_bytes() + launcher
    whole, origin = requested or int(available * _DEFAULT_SHARE), "--ram"
    if requested is None:
        origin = limit.name
    elif requested > available:
        whole, origin = int(available * _LARGEST_SHARE), limit.name
        reporter.note(
            f"--ram {format_bytes(requested)} is more than the {limit.name} allows now, "
            f"so the budget is {format_bytes(whole)}."
        )
    return Budget(max((whole - launcher) // ranks, 1), origin, whole, ranks, launcher)


def _launcher_bytes() -> int:
    """torchrun has imported torch too."""
    parent = psutil.Process().parent() if "TORCHELASTIC_RUN_ID" in os.environ else None
    return process_bytes(parent) if parent else 0
