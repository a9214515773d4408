"""Show events on standard error: notes as lines, and progress as one live line."""

import contextlib
import shutil
import sys
import time
from collections.abc import Mapping
from typing import Any, TextIO

from steadydet.report import text

_LIVE_SECONDS = 0.2
_LOGGED_SECONDS = 15.0  # A log file or a notebook keeps every line, so it gets fewer.


def write(stream: TextIO | None, content: str) -> None:
    """Write without ever raising: a closed terminal or a narrow code page must not end a run."""
    if stream is not None:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        with contextlib.suppress(OSError, ValueError):
            stream.write(content.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()


class Terminal:
    def __init__(self, *, quiet: bool) -> None:
        self._stream = None if quiet else sys.stderr
        self._live = self._stream is not None and self._stream.isatty()
        self._shown_width = 0
        self._next_progress = 0.0

    def show(self, event: Mapping[str, Any]) -> None:
        kind = event["kind"]
        if "message" in event:
            self.line(event["message"])
        elif kind == "plan":
            self.line(text.plan(event))
        elif kind == "step":
            self.progress(_step_line(event), force=event["step"] == event["steps"])
        elif kind == "evaluation":
            by = ", by the watcher" if event.get("by") == "watcher" else ""
            best = ", the best so far" if event.get("best") else ""
            took = text.duration(event["seconds"])
            self.line(f"step {event['step']:,}: {text.headline(event)} in {took}{by}{best}")

    def line(self, content: str) -> None:
        self.clear()
        write(self._stream, text.printable(content) + "\n")

    def progress(self, content: str, *, force: bool = False) -> None:
        if time.monotonic() < self._next_progress and not force:
            return
        self._next_progress = time.monotonic() + (_LIVE_SECONDS if self._live else _LOGGED_SECONDS)
        if not self._live:
            self.line(content)
            return
        content = content[: shutil.get_terminal_size().columns - 1]
        write(self._stream, "\r" + content.ljust(self._shown_width))
        self._shown_width = len(content)

    def clear(self) -> None:
        if self._shown_width:
            write(self._stream, "\r" + " " * self._shown_width + "\r")
            self._shown_width = 0


def _step_line(event: Mapping[str, Any]) -> str:
    parts = [
        f"{event['step']:,}/{event['steps']:,}",
        f"loss {event['mean_loss']:.3f}",
        f"{event['images_per_second']:.1f} images/s",
        f"{text.duration(event['seconds_left'])} left",
    ]
    for label, kind in (("GPU", "vram"), ("RAM", "ram")):
        if event[f"{kind}_budget_bytes"]:
            parts.append(f"{label} {text.memory_use(event, kind)}")
    return "  ".join(parts) + " a rank" * (event.get("ranks", 1) > 1)
