"""Outlive the signals that are meant for a child, and see that it gets each of them once."""

from __future__ import annotations

import signal
import subprocess
import sys
import threading
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_WITNESS_SECONDS = 0.3


class SignalRelay:
    """Ctrl-C goes to the whole process group, and `kill` or `docker stop` to us alone.

    A handler cannot tell which, and to many trainers a second Ctrl-C means "do not save". So an
    idle process in our group is the witness: if the signal ends it, the child has had it too.
    """

    def __init__(self) -> None:
        self._received: list[int] = []
        self._previous: dict[int, Any] = {}
        self._witness: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> SignalRelay:
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
                if signal.getsignal(number) != signal.SIG_IGN:  # nohup's choice is inherited.
                    self._previous[number] = signal.signal(number, self._note)
            if sys.platform != "win32":  # There the console tells all its processes.
                self._witness = _idle_process()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._witness:
            self._witness.communicate()

    def pass_on(self, child: subprocess.Popen[bytes]) -> None:
        if not (self._received and self._witness):
            return
        try:
            self._witness.wait(_WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            while self._received:
                child.send_signal(self._received.pop(0))
        else:
            self._witness.communicate()
            self._witness = _idle_process()
            self._received.clear()

    def _note(self, number: int, _frame: object) -> None:
        self._received.append(number)


def _idle_process() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-I", "-S", "-c", "input()"]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
