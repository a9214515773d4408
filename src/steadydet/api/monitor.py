"""Run any command, and follow the memory of its process tree. Imports no torch."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from steadydet.api.signal_relay import SignalRelay
from steadydet.core.errors import InputError, brief, explained, first_line
from steadydet.core.files import make_folder, write_json
from steadydet.core.reporter import Reporter
from steadydet.core.sizes import MIB, parse_bytes
from steadydet.core.urls import without_secrets
from steadydet.memory.gpus import GpuMeter, gpu_load
from steadydet.memory.machine import Limit, tightest_limit
from steadydet.memory.timeline import SHM, Reading, Timeline
from steadydet.memory.tree import ProcessTree
from steadydet.report.events import Events
from steadydet.report.monitor import files as monitor_files
from steadydet.report.monitor import text as monitor_text

_FILES = _ROWS, _PICTURE, _SUMMARY = "timeline.csv", "timeline.png", "summary.json"
_SHORTEST_PAUSE, _USUAL_PAUSE = 0.1, 1.0
# Reading a large process's page tables is slow, so readings get only a share of a core. The share
# is larger at first, so that a short run gets enough readings.
_SHARE_OF_A_CORE, _EARLY_SHARE, _EARLY_SECONDS = 0.05, 0.15, 60
# The CSV gets this many readings each time the run's length doubles, so a month's file is small.
_ROWS_IN_A_DOUBLING = 700
_REFRESH_SECONDS = 120.0
_STANDARD_ERROR = 2
_KILLED = 137  # The exit status that a shell reports after SIGKILL.


def monitor(
    command: Sequence[str | os.PathLike[str]],
    *,
    out: str | os.PathLike[str] | None = None,
    limit: int | str | None = None,
    stdout_to_stderr: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Run `command`, and say which of its processes grows, how fast, and when memory runs out.

    The command keeps the terminal, and gets Ctrl-C. However it ends, the result is returned, with
    its `exit_status`. `limit` is the RAM to forecast against, and is not enforced.
    """
    if isinstance(command, str | os.PathLike) or not command:
        raise InputError(
            "Give the command word by word: `steadydet monitor -- python train.py`, or in Python "
            '["python", "train.py"].'
        )
    words, limit_bytes = [os.fspath(word) for word in command], _limit_bytes(limit)
    if not (program := shutil.which(words[0])):
        raise InputError(
            f"{brief(words[0])} is not a program that can be run. Give the command word by word, "
            "and a script after its interpreter: `steadydet monitor -- python train.py`."
        )
    recorder = _Recorder(_new_folder(out), without_secrets(words), Events(quiet=quiet))
    with SignalRelay() as relay, contextlib.closing(GpuMeter()) as gpus:
        with explained(words[0], "cannot be run", "Put its interpreter before it."):
            child = subprocess.Popen(
                [program, *words[1:]] if sys.platform == "win32" else words,
                stdout=_STANDARD_ERROR if stdout_to_stderr else None,
                close_fds=False,  # The shell may have opened files for the command.
            )
        for reading in _readings(child, relay, gpus, limit_bytes):
            recorder.add(reading)
        return recorder.finish(child.returncode)


def _readings(
    child: subprocess.Popen[bytes], relay: SignalRelay, gpus: GpuMeter, limit: int | None
) -> Iterator[Reading]:
    tree, start, due = ProcessTree(child.pid), time.monotonic(), _SHORTEST_PAUSE
    while child.poll() is None:
        relay.pass_on(child)
        if (now := time.monotonic() - start) >= due:
            spent = time.thread_time()
            members, held = tree.read()
            if members and held:
                ram_limit = _ram_limit(limit, held)
                yield Reading(now, members, held, ram_limit, _shm(), gpus.read(gpu_load))
            pause = min(max(now / 300, _SHORTEST_PAUSE), _USUAL_PAUSE)
            share = _EARLY_SHARE if now < _EARLY_SECONDS else _SHARE_OF_A_CORE
            due = now + max(pause, min((time.thread_time() - spent) / share, 10))
        time.sleep(_SHORTEST_PAUSE / 2)


class _Recorder:
    """Keeps the files up to date, since whatever kills the command may kill the monitor too."""

    def __init__(self, folder: Path, command: list[str], reporter: Reporter) -> None:
        self._folder, self._command, self._reporter = folder, command, reporter
        self._timeline = Timeline()
        self._unwritten: Reading | None = None
        self._next_row, self._next_refresh = 0.0, _REFRESH_SECONDS
        self._warned = self._failed = False

    def add(self, reading: Reading) -> None:
        self._timeline.add(reading)
        self._unwritten = reading
        if reading.seconds >= self._next_row:
            self._next_row = reading.seconds * 2 ** (1 / _ROWS_IN_A_DOUBLING)
            self._write_rows()
        if reading.seconds >= self._next_refresh:
            self._next_refresh = reading.seconds + _REFRESH_SECONDS
            result = self._write_verdict({"exit_status": None, "signal": None})
            if result["verdict"] == "growing" and not self._warned:
                self._reporter.line(f"steadydet monitor, so far: {monitor_text.verdict(result)}")
            self._warned = result["verdict"] == "growing"

    def finish(self, status: int) -> dict[str, Any]:
        self._write_rows()
        if status >= 0:
            return self._write_verdict({"exit_status": status, "signal": None})
        names = {number.value: number.name for number in signal.Signals}
        name = names.get(-status, f"signal {-status}")
        return self._write_verdict({"exit_status": 128 - status, "signal": name})

    def _write_rows(self) -> None:
        if self._unwritten:
            with self._writing():
                monitor_files.append_rows(self._folder / _ROWS, self._unwritten)
        self._unwritten = None

    def _write_verdict(self, ending: dict[str, Any]) -> dict[str, Any]:
        verdict = self._timeline.verdict(killed=ending["exit_status"] == _KILLED)
        result = {"version": 1, "command": self._command, "out": str(self._folder)}
        with self._writing():
            write_json(self._folder / _SUMMARY, result | ending | verdict)
            if verdict["memory"]:
                growing = {finding["process"] for finding in verdict["growing"]}
                monitor_files.draw(self._folder / _PICTURE, self._timeline, growing)
        return result | ending | verdict

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """A full disk or a broken matplotlib must not end the monitor while its command runs."""
        try:
            yield
        except Exception as error:
            if not self._failed:
                self._reporter.line(
                    f"{self._folder}: cannot write the timeline ({first_line(error)})."
                )
            self._failed = True


def _limit_bytes(limit: int | str | None) -> int | None:
    try:
        size = parse_bytes(limit) if isinstance(limit, str) else limit
    except ValueError as error:
        raise InputError(f"--limit: {error}.") from None
    if size is not None and size < MIB:
        raise InputError(f"--limit {limit} is under 1 MiB. Write it with a unit, like 16G.")
    return size


def _new_folder(out: str | os.PathLike[str] | None) -> Path:
    if out is None:
        stem = time.strftime("runs/monitor-%Y%m%d-%H%M%S")
        names = (f"{stem}-{number + 1}" if number else stem for number in itertools.count())
        out = next(name for name in names if not os.path.exists(name))
    folder = Path(out).expanduser()
    if taken := [name for name in _FILES if os.path.exists(folder / name)]:
        raise InputError(f"{folder} already holds {taken[0]}. Choose another folder with --out.")
    make_folder(folder, "--out")
    return folder


def _ram_limit(given: int | None, held: int) -> Limit:
    if given:
        return Limit("--limit", given, given - held)
    tightest = tightest_limit()
    return tightest._replace(total=min(held + tightest.free, tightest.total))


def _shm() -> Limit | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(SHM)
            return Limit(f"size of {SHM}", usage.total, usage.free) if usage.total else None
    return None
