"""A process tree's memory over time, and the verdict: what grows, how fast, and until when."""

import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from steadydet.memory.gpus import GpuLoad
from steadydet.memory.machine import Limit
from steadydet.memory.tree import Member
from steadydet.memory.trend import Trace, growth

RAM, SHM = "RAM", "/dev/shm"
SHORTEST_SECONDS = 5.0
_SHORTEST_LIFE = 1.5
_MOST_ROLES = 128
# A process that ended within this last part of the run was only shutting down.
_SHUTDOWN_SHARE, _SHUTDOWN_SECONDS = 0.2, 15.0
_NOTABLE_SECONDS = 20.0
_NOTABLE_SHARE = 0.25  # Short-lived processes count if they grow for this share of the run.


class Reading(NamedTuple):
    seconds: float
    members: Sequence[Member]
    held: int
    limit: Limit  # Its `total` is the most that the process tree could hold.
    shm: Limit | None = None
    gpus: Sequence[GpuLoad] = ()


class Usage:
    """One role's use of one kind of memory. Each process that takes the role is one "life"."""

    def __init__(self, total: Trace) -> None:
        self._total = total
        self.trace, self._life, self._with_inherited = Trace(), Trace(), Trace()
        self.pid = self.lives = self.inherited = self._first_inherited = 0
        self.shared = Trace()
        self._growing_seconds = 0.0
        # The growth rate of each recent life that grew, and whether copy-on-write caused it.
        self._growing_lives: deque[tuple[float, bool]] = deque(maxlen=15)

    def add(self, seconds: float, member: Member) -> None:
        if member.pid != self.pid:
            if rate := self._life_rate():
                self._growing_seconds += self._life.seconds
                self._growing_lives.append((rate, self._is_copy_on_write(rate)))
            self._life, self._with_inherited = Trace(), Trace()
            self._first_inherited = member.inherited
            self.pid, self.lives = member.pid, self.lives + 1
        self.inherited = member.inherited
        self.trace.add(seconds, member.ram)
        self.shared.add(seconds, member.shared)
        self._life.add(seconds, member.ram)
        self._with_inherited.add(seconds, member.ram + member.inherited)

    def finding(self, now: float, killed: bool) -> dict[str, Any] | None:
        """How this role grows, or None if it is flat."""
        present = now - self.trace.last <= max(_SHUTDOWN_SHARE * now, _SHUTDOWN_SECONDS)
        lasting = killed or self.trace.seconds >= min(_NOTABLE_SHARE * now, _NOTABLE_SECONDS)
        if present and lasting and (rate := growth(self.trace, self._total.peak, killed)):
            cause = "copy-on-write" if self._is_copy_on_write(rate, killed) else None
            cause = "shared memory" if growth(self.shared, killed=killed) > rate / 2 else cause
            return {"bytes_per_second": rate, "cause": cause, "freed_on_exit": False}
        lives, seconds = list(self._growing_lives), self._growing_seconds
        if rate := self._life_rate():
            lives.append((rate, self._is_copy_on_write(rate)))
            seconds += self._life.seconds
        if seconds < _NOTABLE_SHARE * now or not lives:
            return None
        rate, copies = statistics.median_low(lives)
        cause = "copy-on-write" if copies else None
        return {"bytes_per_second": rate, "cause": cause, "freed_on_exit": True}

    def _life_rate(self) -> float:
        return growth(self._life, self._total.peak) if self._life.seconds >= _SHORTEST_LIFE else 0.0

    def _is_copy_on_write(self, rate: float, killed: bool = False) -> bool:
        """Whether the process's private pages grow only as its inherited pages shrink."""
        copied = self._first_inherited - self.inherited
        return (
            copied > rate * self._life.seconds / 2
            and growth(self._with_inherited, killed=killed) < rate / 2
        )


class Timeline:
    """All readings, in memory that does not grow with the run. Dicts are keyed by memory kind."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.totals: dict[str, Trace] = defaultdict(Trace)
        self.limits: dict[str, Limit] = {}
        self.usages: dict[str, dict[str, Usage]] = defaultdict(dict)
        self.shared = Trace()
        self.busy: dict[str, Trace] = defaultdict(Trace)

    def add(self, reading: Reading) -> None:
        self.seconds = now = reading.seconds
        self._add(RAM, reading.held, reading.limit, reading.members)
        self.shared.add(now, sum(member.shared for member in reading.members))
        if shm := reading.shm:
            self._add(SHM, shm.total - shm.free, shm, [])
        for gpu in reading.gpus:
            kind, sizes = f"GPU {gpu.number}", gpu.bytes_by_pid
            users = [Member(m.role, m.pid, sizes[m.pid]) for m in reading.members if m.pid in sizes]
            self._add(kind, gpu.used, Limit(f"memory of {kind}", gpu.total, 0), users)
            if gpu.busy_percent is not None:
                self.busy[kind].add(now, gpu.busy_percent)

    def verdict(self, *, killed: bool = False) -> dict[str, Any]:
        is_long_enough = self.seconds >= SHORTEST_SECONDS
        growing, memory = [], {}
        for kind, total in self.totals.items():
            findings = self._findings(kind, killed) if is_long_enough else []
            lasting = [finding for finding in findings if not finding["freed_on_exit"]]
            rate, limit = sum(f["bytes_per_second"] for f in lasting), self.limits[kind]
            memory[kind] = {
                "peak_bytes": int(total.peak),
                "last_bytes": int(total.latest),
                "limit_bytes": limit.total,
                "limit": limit.name,
                "bytes_per_second": rate,
                "seconds_to_limit": _seconds_left(limit.total - total.recent_peak(), lasting),
            }
            growing += findings
        verdict = "sawtooth" if growing else "flat" if is_long_enough else "too-short"
        if any(not finding["freed_on_exit"] for finding in growing):
            verdict = "growing"
        processes = [
            {"process": role, "pid": use.pid, "lives": use.lives, "peak_bytes": int(use.trace.peak)}
            for role, use in self.usages[RAM].items()
        ]
        return {
            "verdict": verdict,
            "seconds": self.seconds,
            "growing": sorted(growing, key=lambda g: (g["freed_on_exit"], -g["bytes_per_second"])),
            "memory": memory,
            "peak_shared_bytes": int(self.shared.peak),
            "processes": sorted(processes, key=lambda process: -process["peak_bytes"]),
        }

    def _add(self, kind: str, held: int, limit: Limit, members: Sequence[Member]) -> None:
        self.totals[kind].add(self.seconds, held)
        self.limits[kind], usages = limit, self.usages[kind]
        for member in members:
            if member.role not in usages and len(usages) >= _MOST_ROLES:
                present = {other.role for other in members}
                if not (gone := [role for role in usages if role not in present]):
                    continue  # The process still counts in the total.
                del usages[min(gone, key=lambda role: usages[role].trace.peak)]
            usages.setdefault(member.role, Usage(self.totals[kind])).add(self.seconds, member)

    def _findings(self, kind: str, killed: bool) -> list[dict[str, Any]]:
        findings, total = [], self.totals[kind]
        for role, usage in self.usages[kind].items():
            if finding := usage.finding(self.seconds, killed):
                most = usage.inherited if finding["cause"] == "copy-on-write" else None
                who = {"memory": kind, "process": role, "pid": usage.pid, "lives": usage.lives}
                findings.append(who | finding | {"at_most_bytes": most})
        # The total can grow with no role to blame: flat processes may pile up, and a driver may not
        # say which process holds a GPU's memory.
        has_gpu_users = kind != RAM and self.usages[kind]
        explained = has_gpu_users or any(not finding["freed_on_exit"] for finding in findings)
        if not explained and (rate := growth(total, total.peak, killed)):
            who = {"memory": kind, "process": None, "pid": None, "lives": None}
            how = {"bytes_per_second": rate, "cause": None, "freed_on_exit": False}
            findings.append(who | how | {"at_most_bytes": None})
        return findings


def _seconds_left(room: float, findings: list[dict[str, Any]]) -> float | None:
    """Seconds until `room` is used up, or None for never. Copy-on-write growth has an end."""
    rate, elapsed = sum(finding["bytes_per_second"] for finding in findings), 0.0
    endings = sorted(
        (finding["at_most_bytes"] / finding["bytes_per_second"], finding["bytes_per_second"])
        for finding in findings
        if finding["at_most_bytes"] is not None
    )
    for end, ending_rate in endings:
        if rate * (end - elapsed) >= room:
            return elapsed + max(room, 0) / rate
        room, rate, elapsed = room - rate * (end - elapsed), rate - ending_rate, end
    return elapsed + max(room, 0) / rate if len(endings) < len(findings) else None
