"""Everything that a run tells goes from here to the terminal, `events.jsonl` and TensorBoard."""

from __future__ import annotations

import contextlib
import io
import json
import time
from collections.abc import Container
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadydet.core.reporter import Reporter
from steadydet.report.terminal import Terminal

if TYPE_CHECKING:
    from steadydet.report.tensorboard import TensorBoard

EVENTS_VERSION = 1


class Events(Reporter):
    def __init__(self, *, quiet: bool = False) -> None:
        self.terminal = Terminal(quiet=quiet)
        self.board: TensorBoard | None = None
        self._file: io.FileIO | None = None
        self._early: list[dict[str, Any]] = []  # What happened before there was a run folder.
        self._torn = False

    def __enter__(self) -> Events:
        return self

    def __exit__(self, *_: object) -> None:
        self.terminal.clear()
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    def line(self, message: str) -> None:
        self.terminal.line(message)

    def progress(self, message: str) -> None:
        self.terminal.progress(message)

    def emit(self, kind: str, **fields: Any) -> None:
        event = {"version": EVENTS_VERSION, "time": round(time.time(), 3), "kind": kind, **fields}
        self.terminal.show(event)
        if self._file:
            self._append(event)
        else:
            self._early.append(event)
        if self.board:
            self.board.add(event)

    def take_unlogged(self, kinds: Container[str]) -> list[dict[str, Any]]:
        """For a process with no log. Events of other kinds are let go."""
        events, self._early = self._early, []
        return [event for event in events if event["kind"] in kinds]

    def log_to(self, path: Path) -> None:
        self._file = io.FileIO(path, "a+")
        self._file.truncate(_whole_lines_length(self._file))
        for event in self._early:
            self._append(event)
        self._early.clear()

    def _append(self, event: dict[str, Any]) -> None:
        assert self._file
        line = json.dumps(event).encode() + b"\n"
        try:
            if self._torn:
                self._file.truncate(_whole_lines_length(self._file))
            if self._file.write(line) != len(line):
                raise OSError(0, "No space left on device")
            self._torn = False
        except OSError as error:
            if not self._torn:
                self.line(
                    f"Cannot write {self._file.name} ({error.strerror}). The run goes on, "
                    "and its log has a gap until there is room."
                )
            self._torn = True


def _whole_lines_length(file: io.FileIO) -> int:
    """A kill or a full disk can leave half a line at the end."""
    end = file.seek(0, io.SEEK_END)
    while end:
        start = file.seek(max(end - 4096, 0))
        if (newline := file.read(end - start).rfind(b"\n")) >= 0:
            return start + newline + 1
        end = start
    return 0
