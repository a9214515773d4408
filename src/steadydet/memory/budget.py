"""The RAM budget: the user's, or a safe share of what is really available."""

import os
from typing import NamedTuple

import psutil

from steadydet.core.reporter import Reporter
from steadydet.core.sizes import format_bytes
from steadydet.memory.machine import tightest_limit
from steadydet.memory.usage import held_bytes, process_bytes

_DEFAULT_SHARE = 0.8  # The rest is left for libraries, the page cache and other programs.
_LARGEST_SHARE = 0.97


class Budget(NamedTuple):
    """One process's RAM budget. The ranks on a machine share what torchrun leaves of `total`."""

    bytes: int
    origin: str  # What sets the budget: "--ram", or the name of a limit.
    total: int  # The budget of all ranks on this machine, and of their launcher.
    ranks: int = 1
    launcher_bytes: int = 0

    def for_machine(self, parts: dict[str, int]) -> dict[str, int]:
        """Turn one rank's memory parts into those of the whole machine."""
        launcher = {"torchrun": self.launcher_bytes} if self.launcher_bytes else {}
        return {name: size * self.ranks for name, size in parts.items()} | launcher


def ram_budget(requested: int | None, reporter: Reporter, ranks: int = 1) -> Budget:
    limit, launcher = tightest_limit(), _launcher_bytes()
    available = limit.free + ranks * held_bytes() + launcher
    total, origin = requested or int(available * _DEFAULT_SHARE), "--ram"
    if requested is None:
        origin = limit.name
    elif requested > available:
        total, origin = int(available * _LARGEST_SHARE), limit.name
        reporter.note(
            f"--ram {format_bytes(requested)} is more than the {limit.name} allows now, "
            f"so the budget is {format_bytes(total)}."
        )
    return Budget(max((total - launcher) // ranks, 1), origin, total, ranks, launcher)


def _launcher_bytes() -> int:
    """The RAM that torchrun holds, which matters because it has imported torch too."""
    parent = psutil.Process().parent() if "TORCHELASTIC_RUN_ID" in os.environ else None
    return process_bytes(parent) if parent else 0
