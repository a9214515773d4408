"""Turn Ctrl-C, SIGTERM or a closed console into a request that the loop answers when it can."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from steadydet.runtime.console_close import on_console_close

_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, n)]


class Interrupted(KeyboardInterrupt):
    """The run was stopped on request. `summary` is set once the run is saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.exit_status = 128 + signal_number
        self.summary: dict[str, Any] | None = None


def catch_signal(number: int, handler: Callable[[int, Any], None], until: ExitStack) -> None:
    """Install `handler`, and restore the previous one when `until` closes."""
    previous = signal.signal(number, handler)
    until.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)


class StopRequest:
    def __init__(self) -> None:
        self._signal: int | None = None
        self._handlers = ExitStack()

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                catch_signal(number, self._note, self._handlers)
            self._handlers.enter_context(on_console_close(lambda: self._note(signal.SIGTERM, None)))
        return self

    def __exit__(self, *_: object) -> None:
        self._handlers.close()

    def interruption(self) -> Interrupted | None:
        return None if self._signal is None else Interrupted(self._signal)

    def check(self) -> None:
        if interruption := self.interruption():
            raise interruption

    def _note(self, number: int, _frame: object) -> None:
        if self._signal == number == signal.SIGINT:  # A second Ctrl-C stops at once.
            raise KeyboardInterrupt
        self._signal = number
