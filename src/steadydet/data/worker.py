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

Result = TypeVar("Result")

# The parent's import path replaces the child's, so that both run the same code.
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from steadydet.data.worker import serve; serve()"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class WorkerDiedError(Exception):
    pass


class Worker:
    def __init__(self) -> None:
        # In a group of its own, a worker does not get the Ctrl-C that is meant for the run.
        flags = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD,
            creationflags=flags,
            start_new_session=sys.platform != "win32",
        )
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
    with contextlib.suppress(EOFError, BrokenPipeError), results:
        while True:
            function, job = pickle.load(sys.stdin.buffer)
            pickle.dump(function(job), results, pickle.HIGHEST_PROTOCOL)
            results.flush()
