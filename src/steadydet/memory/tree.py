"""Read a monitored command's processes: what to call each one, and the memory that it causes."""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import psutil

from steadydet.memory.usage import process_bytes

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_INTERPRETER = re.compile(r"(python|pypy)[\d.]*[tw]?(\.exe)?|(ba|da|z)?sh", re.IGNORECASE)
_LONGEST_NAME = 60


class Member(NamedTuple):
    role: str  # A worker that replaces another takes over its role.
    pid: int
    ram: int  # Includes its part of shared memory. Inherited pages count for the parent.
    shared: int = 0
    inherited: int = 0  # The bytes that a fork still shares with its parent, and may yet copy.


class _Pages(NamedTuple):
    anonymous: int
    private: int
    proportional: int
    shared: int = 0
    forked: bool = False


class _Identity(NamedTuple):
    name: str
    role: str


class ProcessTree:
    def __init__(self, pid: int) -> None:
        self._known: dict[psutil.Process, _Identity] = {}
        with contextlib.suppress(psutil.Error):
            self._known[psutil.Process(pid)] = _Identity("", "")

    def read(self) -> tuple[list[Member], int]:
        """Returns the processes, and the bytes that they hold together, counting each page once."""
        readings = {}
        for process in self._processes():
            with contextlib.suppress(psutil.Error, OSError):  # The process has just ended.
                if process.status() != psutil.STATUS_ZOMBIE:
                    pages = _pages(process)
                    readings[process] = pages, process.ppid(), _name(process, pages.forked)
        # The name changes when a process starts another program.
        known = {p: k for p, k in self._known.items() if p in readings and k.name == readings[p][2]}
        forkers = {parent for pages, parent, _ in readings.values() if pages.forked}
        members: dict[int, Member] = {}
        for process, (pages, parent, name) in readings.items():
            if process not in known:
                owner = members[parent].role if parent in members else None
                taken = {identity.role for identity in known.values()}
                role = next(role for role in _roles(name, owner) if role not in taken)
                known[process] = _Identity(name, role)
            # Proportional sizes would show a parent growing as its forks copy its pages.
            is_leaf_fork = pages.forked and process.pid not in forkers
            ram = pages.private if is_leaf_fork else pages.anonymous
            inherited = max(pages.anonymous - ram, 0)
            members[process.pid] = Member(
                known[process].role, process.pid, ram + pages.shared, pages.shared, inherited
            )
        self._known = known
        held = sum(pages.proportional + pages.shared for pages, _, _ in readings.values())
        # A fork made during this reading takes a share of the pages that `held` misses.
        return list(members.values()), max([held, *(member.ram for member in members.values())])

    def _processes(self) -> list[psutil.Process]:
        """List parents before their children. A process is followed even after its parent ends."""
        processes: dict[psutil.Process, None] = {}
        for process in self._known:
            with contextlib.suppress(psutil.Error):
                if process not in processes and process.is_running():
                    family = [process, *sorted(process.children(recursive=True), key=_start_order)]
                    processes |= dict.fromkeys(family)
        return list(processes)


def _start_order(process: psutil.Process) -> tuple[float, int]:
    try:
        return process.create_time(), process.pid
    except psutil.Error:
        return 0.0, process.pid


def _roles(name: str, owner: str | None) -> Iterator[str]:
    for number in itertools.count():
        if name == "worker" and owner:
            yield f"worker {number} of {owner}"
        else:
            yield f"{name} ({number + 1})" if number else name


def _name(process: psutil.Process, forked: bool) -> str:
    try:
        words = process.cmdline()
    except psutil.AccessDenied:
        words = []
    if forked or "--multiprocessing-fork" in words:
        return "worker"
    if not words:  # The command line is empty for a moment as a process starts or ends.
        return process.name()
    name = PureWindowsPath(words[0]).name  # This splits at both kinds of slash.
    if _INTERPRETER.fullmatch(name):
        for before, word in itertools.pairwise(words):
            if before == "-c":
                helper = re.match(r"from (multiprocessing\.\w+)", word)
                return helper[1] if helper else f"{name} -c"
            if not word.startswith("-") and before not in ("-X", "-W"):
                return PureWindowsPath(word).name[:_LONGEST_NAME]
    return name[:_LONGEST_NAME]


def _pages(process: psutil.Process) -> _Pages:
    if sys.platform == "linux":
        folder = Path(f"/proc/{process.pid}")
        # Old kernels lack this file or some of its fields.
        with contextlib.suppress(FileNotFoundError, PermissionError, KeyError):
            lines = (folder / "smaps_rollup").read_bytes().splitlines()[1:]
            size = {name: int(kib) * 1024 for name, kib, _ in map(bytes.split, lines)}
            flags = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[6])
            swapped = size[b"SwapPss:"]  # A leak that is swapped out is still a leak.
            return _Pages(
                size[b"Anonymous:"] + swapped,
                min(size[b"Private_Dirty:"], size[b"Pss_Anon:"]) + swapped,
                size[b"Pss_Anon:"] + swapped,
                size[b"Pss_Shmem:"],
                bool(flags & _FORKED_WITHOUT_EXEC),
            )
    # Use committed memory on Windows, which trims leaked pages out of the resident size.
    held = process.memory_info().vms if sys.platform == "win32" else process_bytes(process)
    return _Pages(held, held, held)
