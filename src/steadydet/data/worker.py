"""A loader worker: a plain subprocess that reads calls and writes their results on its pipes.

It imports no torch and needs neither fork nor shared memory. multiprocessing is avoided because
its spawn method would run an unguarded user script again.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from steadydet.core.processes import start_helper

Result = TypeVar("Result")
_ENTRY_POINT = "steadydet.data.worker.serve"


class WorkerDiedError(Exception):
    pass


class Worker:
    def __init__(self) -> None:
        self._process = start_helper(_ENTRY_POINT, stdout=subprocess.PIPE)
        assert self._process.stdin and self._process.stdout
        self._calls, self._results = self._process.stdin, self._process.stdout

    def call(self, function: Callable[[Any], Result], job: object) -> Result:
        try:
            pickle.dump((function, job), self._calls, pickle.HIGHEST_PROTOCOL)
            self._calls.flush()
            return pickle.load(self._results)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            raise WorkerDiedError(f"exit status {self._process.returncode}") from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._calls, self._results):
            with contextlib.suppress(OSError):
                pipe.close()


def serve() -> None:
    """Runs until the parent closes the pipe, which its death also does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A stray print must not enter the pipe.
    while True:
        try:
            function, job = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):  # The parent ended, perhaps within a call.
            return
        result = function(job)
        try:
            pickle.dump(result, results, pickle.HIGHEST_PROTOCOL)
            results.flush()
        except OSError:  # Windows calls a broken pipe an invalid argument.
            os._exit(0)  # An ordinary exit would try the write again, and complain.
