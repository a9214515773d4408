"""Survive the signals meant for a monitored command, and see that it gets each exactly once."""

from __future__ import annotations

import signal
import subprocess
import sys
import threading
from contextlib import ExitStack

from steadydet.runtime.stop import catch_signal

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_WITNESS_SECONDS = 0.3


class SignalRelay:
    """Passes on only those signals that the child has not received itself.

    Ctrl-C reaches the whole process group, while `kill` and `docker stop` reach only this process.
    A handler cannot tell which happened, and to many trainers a second Ctrl-C means "do not save".
    So an idle process in the group is a witness: if the signal ends it, the child got it too.
    """

    def __init__(self) -> None:
        self._received: list[int] = []
        self._handlers = ExitStack()
        self._witness: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> SignalRelay:
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
                if signal.getsignal(number) != signal.SIG_IGN:  # Leave alone what nohup ignores.
                    catch_signal(number, self._note, self._handlers)
            if sys.platform != "win32":  # A Windows console signals all its processes.
                self._witness = _idle_process()
        return self

    def __exit__(self, *_: object) -> None:
        self._handlers.close()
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
