"""Send a command's messages and events to the terminal, `events.jsonl` and TensorBoard."""

from __future__ import annotations

import contextlib
import io
import json
import time
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from steadydet.core.reporter import Reporter
from steadydet.core.urls import without_secrets
from steadydet.report.terminal import Terminal

EVENTS_VERSION = 1
FINISHED_STATUSES = ("completed", "early_stopped")  # A run with any other status was cut short.
Event = dict[str, Any]


class Events(Reporter):
    def __init__(self, *, quiet: bool = False) -> None:
        self.terminal = Terminal(quiet=quiet)
        self.listeners: list[Callable[[Event], None]] = []
        self.stop_requested = False  # A listener may set this, to end a run after its step.
        self._file: io.FileIO | None = None
        self._unlogged: list[Event] = []  # Events wait here until there is a log file.
        self._last_write_failed = False

    def __enter__(self) -> Events:
        return self

    def __exit__(self, *_: object) -> None:
        self.terminal.clear()
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    def line(self, message: str) -> None:
        self.terminal.line(without_secrets(message))

    def progress(self, message: str) -> None:
        self.terminal.progress(without_secrets(message))

    def emit(self, kind: str, **fields: Any) -> None:
        fields = without_secrets(fields)
        event = {"version": EVENTS_VERSION, "time": round(time.time(), 3), "kind": kind, **fields}
        self.terminal.show(event)
        if self._file:
            self._append(event)
        else:
            self._unlogged.append(event)
        for listener in self.listeners:
            listener(event)

    def take_unlogged(self, kinds: Container[str]) -> list[Event]:
        """Hand over the waiting events of these kinds and drop the rest, on a rank with no log."""
        events, self._unlogged = self._unlogged, []
        return [event for event in events if event["kind"] in kinds]

    def log_to(self, path: Path) -> None:
        self._file = io.FileIO(path, "a+")
        self._file.truncate(_whole_lines_length(self._file))
        for event in self._unlogged:
            self._append(event)
        self._unlogged.clear()

    def _append(self, event: Event) -> None:
        assert self._file
        line = json.dumps(event).encode() + b"\n"
        try:
            if self._last_write_failed:
                self._file.truncate(_whole_lines_length(self._file))
            if self._file.write(line) != len(line):
                raise OSError(0, "No space left on device")
            self._last_write_failed = False
        except OSError as error:
            if not self._last_write_failed:
                self.line(
                    f"Cannot write {self._file.name} ({error.strerror}). The run goes on, "
                    "and its log has a gap until there is room."
                )
            self._last_write_failed = True


def _whole_lines_length(file: io.FileIO) -> int:
    """The length up to the last newline. A kill or a full disk can leave half a line after it."""
    end = file.seek(0, io.SEEK_END)
    while end:
        start = file.seek(max(end - 4096, 0))
        if (newline := file.read(end - start).rfind(b"\n")) >= 0:
            return start + newline + 1
        end = start
    return 0
