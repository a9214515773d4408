"""The RAM budget: the user's, or a safe share of what is really available."""

from typing import NamedTuple

from steadydet.core.problems import Say
from steadydet.core.sizes import format_bytes
from steadydet.memory.machine import tightest_limit
from steadydet.memory.usage import held_bytes

_DEFAULT_SHARE = 0.8  # The rest is for libraries, the page cache and other programs.
_LARGEST_SHARE = 0.97


class Budget(NamedTuple):
    bytes: int
    origin: str  # What sets it: "--ram", or the name of a limit.


def ram_budget(requested: int | None, say: Say) -> Budget:
    limit = tightest_limit()
    available = limit.free + held_bytes()
    if requested is None:
        return Budget(int(available * _DEFAULT_SHARE), limit.name)
    if requested <= available:
        return Budget(requested, "--ram")
    reachable = int(available * _LARGEST_SHARE)
    say(
        f"--ram {format_bytes(requested)} is more than the {limit.name} allows now, "
        f"so the budget is {format_bytes(reachable)}."
    )
    return Budget(reachable, limit.name)
