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
_SHUTDOWN_SHARE, _SHUTDOWN_SECONDS = 0.2, 15.0  # A process last seen earlier has gone for good.
_NOTABLE_SECONDS = 20.0
_NOTABLE_SHARE = 0.25  # Of the run, that processes which come and go must spend growing.


class Reading(NamedTuple):
    seconds: float
    members: Sequence[Member]
    held: int
    limit: Limit  # `total` is what the tree could hold.
    shm: Limit | None = None
    gpus: Sequence[GpuLoad] = ()


class Usage:
    """One role's use of one kind of memory, through all the processes that have had the role."""

    def __init__(self, whole: Trace) -> None:
        self._whole = whole
        self.trace, self._life, self._with_inherited = Trace(), Trace(), Trace()
        self.pid = self.lives = self.inherited = self._first_inherited = 0
        self.shared = Trace()
        self._growing_seconds = 0.0
        self._recent: deque[tuple[float, bool]] = deque(maxlen=15)

    def add(self, seconds: float, member: Member) -> None:
        if member.pid != self.pid:
            if rate := self._life_rate():
                self._growing_seconds += self._life.seconds
                self._recent.append((rate, self._copies(rate)))
            self._life, self._with_inherited = Trace(), Trace()
            self._first_inherited = member.inherited
            self.pid, self.lives = member.pid, self.lives + 1
        self.inherited = member.inherited
        self.trace.add(seconds, member.ram)
        self.shared.add(seconds, member.shared)
        self._life.add(seconds, member.ram)
        self._with_inherited.add(seconds, member.ram + member.inherited)

    def finding(self, now: float, killed: bool) -> dict[str, Any] | None:
        present = now - self.trace.last <= max(_SHUTDOWN_SHARE * now, _SHUTDOWN_SECONDS)
        lasting = killed or self.trace.seconds >= min(_NOTABLE_SHARE * now, _NOTABLE_SECONDS)
        if present and lasting and (rate := growth(self.trace, self._whole.peak, killed)):
            cause = "copy-on-write" if self._copies(rate, killed) else None
            cause = "shared memory" if growth(self.shared, killed=killed) > rate / 2 else cause
            return {"bytes_per_second": rate, "cause": cause, "freed_on_exit": False}
        lives, seconds = list(self._recent), self._growing_seconds
        if rate := self._life_rate():
            lives.append((rate, self._copies(rate)))
            seconds += self._life.seconds
        if seconds < _NOTABLE_SHARE * now or not lives:
            return None
        rate, copies = statistics.median_low(lives)
        cause = "copy-on-write" if copies else None
        return {"bytes_per_second": rate, "cause": cause, "freed_on_exit": True}

    def _life_rate(self) -> float:
        return growth(self._life, self._whole.peak) if self._life.seconds >= _SHORTEST_LIFE else 0.0

    def _copies(self, rate: float, killed: bool = False) -> bool:
        """Its own pages grow only as the inherited ones shrink."""
        copied = self._first_inherited - self.inherited
        return (
            copied > rate * self._life.seconds / 2
            and growth(self._with_inherited, killed=killed) < rate / 2
        )


class Timeline:
    """Its size does not depend on the run's length. Dicts are by kind of memory."""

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
        judged = self.seconds >= SHORTEST_SECONDS
        growing, memory = [], {}
        for kind, total in self.totals.items():
            found = self._findings(kind, killed) if judged else []
            lasting = [own for own in found if not own["freed_on_exit"]]
            rate, limit = sum(own["bytes_per_second"] for own in lasting), self.limits[kind]
            memory[kind] = {
                "peak_bytes": int(total.peak),
                "last_bytes": int(total.latest),
                "limit_bytes": limit.total,
                "limit": limit.name,
                "bytes_per_second": rate,
                "seconds_to_limit": _seconds_left(limit.total - total.recent_peak(), lasting),
            }
            growing += found
        verdict = "sawtooth" if growing else "flat" if judged else "too-short"
        if any(not own["freed_on_exit"] for own in growing):
            verdict = "growing"
        processes = [
            {"process": role, "pid": own.pid, "lives": own.lives, "peak_bytes": int(own.trace.peak)}
            for role, own in self.usages[RAM].items()
        ]
        return {
            "verdict": verdict,
            "seconds": self.seconds,
            "growing": sorted(growing, key=lambda g: (g["freed_on_exit"], -g["bytes_per_second"])),
            "memory": memory,
            "peak_shared_bytes": int(self.shared.peak),
            "processes": sorted(processes, key=lambda own: -own["peak_bytes"]),
        }

    def _add(self, kind: str, held: int, limit: Limit, members: Sequence[Member]) -> None:
        self.totals[kind].add(self.seconds, held)
        self.limits[kind], usages = limit, self.usages[kind]
        for member in members:
            if member.role not in usages and len(usages) >= _MOST_ROLES:
                present = {own.role for own in members}
                if not (gone := [role for role in usages if role not in present]):
                    continue  # It still counts in the total.
                del usages[min(gone, key=lambda role: usages[role].trace.peak)]
            usages.setdefault(member.role, Usage(self.totals[kind])).add(self.seconds, member)

    def _findings(self, kind: str, killed: bool) -> list[dict[str, Any]]:
        found, total = [], self.totals[kind]
        for role, usage in self.usages[kind].items():
            if finding := usage.finding(self.seconds, killed):
                most = usage.inherited if finding["cause"] == "copy-on-write" else None
                who = {"memory": kind, "process": role, "pid": usage.pid, "lives": usage.lives}
                found.append(who | finding | {"at_most_bytes": most})
        # Processes may pile up, each of them flat; and a driver may not say who holds a GPU.
        ours_is_known = kind != RAM and self.usages[kind]
        explained = ours_is_known or any(not own["freed_on_exit"] for own in found)
        if not explained and (rate := growth(total, total.peak, killed)):
            who = {"memory": kind, "process": None, "pid": None, "lives": None}
            how = {"bytes_per_second": rate, "cause": None, "freed_on_exit": False}
            found.append(who | how | {"at_most_bytes": None})
        return found


def _seconds_left(room: float, findings: list[dict[str, Any]]) -> float | None:
    """None if the limit is never reached. Copy-on-write ends when all has been copied."""
    rate, elapsed = sum(own["bytes_per_second"] for own in findings), 0.0
    endings = sorted(
        (own["at_most_bytes"] / own["bytes_per_second"], own["bytes_per_second"])
        for own in findings
        if own["at_most_bytes"] is not None
    )
    for end, own_rate in endings:
        if rate * (end - elapsed) >= room:
            return elapsed + max(room, 0) / rate
        room, rate, elapsed = room - rate * (end - elapsed), rate - own_rate, end
    return elapsed + max(room, 0) / rate if len(endings) < len(findings) else None
