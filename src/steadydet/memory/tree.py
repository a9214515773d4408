"""Another program's processes: what to call each, and which memory is its own doing."""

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
    ram: int  # With its part of shared memory. Pages of a fork count for the parent.
    shared: int = 0
    inherited: int = 0  # What a fork still shares with its parent, and may yet copy.


class _Pages(NamedTuple):
    anonymous: int
    private: int
    proportional: int
    shared: int = 0
    forked: bool = False


class _Known(NamedTuple):
    name: str
    role: str


class ProcessTree:
    def __init__(self, pid: int) -> None:
        self._known: dict[psutil.Process, _Known] = {}
        with contextlib.suppress(psutil.Error):
            self._known[psutil.Process(pid)] = _Known("", "")

    def read(self) -> tuple[list[Member], int]:
        """The members, and what they hold together, with each page counted once."""
        found = {}
        for process in self._processes():
            with contextlib.suppress(psutil.Error, OSError):  # It has just ended.
                if process.status() != psutil.STATUS_ZOMBIE:
                    pages = _pages(process)
                    found[process] = pages, process.ppid(), _name(process, pages.forked)
        # The name changes when a process starts another program.
        known = {p: k for p, k in self._known.items() if p in found and k.name == found[p][2]}
        forkers = {parent for pages, parent, _ in found.values() if pages.forked}
        members: dict[int, Member] = {}
        for process, (pages, parent, name) in found.items():
            if process not in known:
                owner = members[parent].role if parent in members else None
                taken = {own.role for own in known.values()}
                role = next(role for role in _roles(name, owner) if role not in taken)
                known[process] = _Known(name, role)
            # Proportional sizes would show a parent growing as its forks copy its pages.
            own = pages.private if pages.forked and process.pid not in forkers else pages.anonymous
            inherited = max(pages.anonymous - own, 0)
            members[process.pid] = Member(
                known[process].role, process.pid, own + pages.shared, pages.shared, inherited
            )
        self._known = known
        held = sum(pages.proportional + pages.shared for pages, _, _ in found.values())
        # A fork made during this reading has taken its share of pages away unseen.
        return list(members.values()), max([held, *(own.ram for own in members.values())])

    def _processes(self) -> list[psutil.Process]:
        """Parents first. One whose parent has ended is still followed."""
        found: dict[psutil.Process, None] = {}
        for process in self._known:
            with contextlib.suppress(psutil.Error):
                if process not in found and process.is_running():
                    family = [process, *sorted(process.children(recursive=True), key=_age)]
                    found |= dict.fromkeys(family)
        return list(found)


def _age(process: psutil.Process) -> tuple[float, int]:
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
    if not words:  # So it is for a moment, as it starts or ends.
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
        with contextlib.suppress(FileNotFoundError, PermissionError, KeyError):  # Old kernels.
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
    # Windows trims a leak out of the resident size, and it is the commit limit that ends a run.
    held = process.memory_info().vms if sys.platform == "win32" else process_bytes(process)
    return _Pages(held, held, held)
