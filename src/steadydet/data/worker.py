"""Worker subprocesses, which read calls from one pipe and write the results to another.

A worker imports no torch, and needs neither fork nor shared memory. `multiprocessing` is not
used, because its spawn method would run a user's script again if it has no `__main__` guard.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import IO, Any, NamedTuple, TypeVar

from steadydet.core.errors import SteadydetError
from steadydet.core.processes import start_helper
from steadydet.core.reporter import SILENT, Reporter
from steadydet.core.sizes import MIB

Result = TypeVar("Result")
_ENTRY_POINT = "steadydet.data.worker.serve"


_EXIT_SECONDS = 2.0
_SIGKILL = -9
# How a fault in native code ends a process: SIGILL, SIGABRT, SIGFPE and SIGSEGV, then Windows'
# access violation, illegal instruction, division by zero, stack overflow, bad heap and fast fail.
_CRASHES = (-4, -6, -8, -11, 0xC0000005, 0xC000001D, 0xC0000094, 0xC00000FD, 0xC0000374, 0xC0000409)
_results: list[IO[bytes]] = []  # In a worker, the pipe to its parent.


class WorkerDiedError(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(f"exit status {status}")
        self.crashed, self.was_killed = status in _CRASHES, status == _SIGKILL


class WorkerFailedError(SteadydetError):
    """An unexpected exception in a worker. The message has its traceback."""


class _Note(NamedTuple):
    message: str


class Worker:
    def __init__(self) -> None:
        self._process = start_helper(_ENTRY_POINT, stdout=subprocess.PIPE)
        assert self._process.stdin and self._process.stdout
        self._calls, self._results = self._process.stdin, self._process.stdout
        _widen(self._results)

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(
        self, function: Callable[[Any], Result], argument: object, reporter: Reporter = SILENT
    ) -> Result:
        """The function's MemoryError or SteadydetError is raised here. See also `tell_parent`."""
        try:
            pickle.dump((function, argument), self._calls, pickle.HIGHEST_PROTOCOL)
            self._calls.flush()
            while isinstance(result := pickle.load(self._results), _Note):
                reporter.note(result.message)
        except (OSError, EOFError, pickle.UnpicklingError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)  # Killing it first would hide its own status.
            self.close()
            raise WorkerDiedError(self._process.returncode) from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._calls, self._results):
            with contextlib.suppress(OSError):
                pipe.close()


def _widen(pipe: IO[bytes]) -> None:
    """With Linux's default of 64 KiB, a worker waits for its parent dozens of times per sample."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(PermissionError):  # The user's allowance for pipes is used up.
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, MIB)


class WorkerPool:
    """Submit a task to `threads`, and let that task use `call`. Workers start when first needed."""

    def __init__(self, size: int, name: str) -> None:
        self.size, self._is_closed = size, False
        self.threads = ThreadPoolExecutor(max(size, 1), f"steadydet-{name}")
        self._idle: deque[Worker] = deque()
        self._busy: set[Worker] = set()

    def call(
        self, function: Callable[[Any], Result], argument: object, *, fresh: bool = False
    ) -> Result:
        """Raises WorkerDiedError, or OSError if there is no room to start a worker."""
        if self._is_closed:
            raise CancelledError
        try:
            worker = Worker() if fresh else self._idle.pop()
        except IndexError:
            worker = Worker()
        self._busy.add(worker)
        try:
            result = worker.call(function, argument)
        except BaseException:
            worker.close()
            raise
        finally:
            self._busy.remove(worker)
        self._idle.append(worker)
        self.end_spare_workers()
        return result

    def end_spare_workers(self) -> None:
        with contextlib.suppress(IndexError):  # Another thread took the last idle worker.
            while len(self._idle) > self.size:
                self._idle.pop().close()

    def close(self) -> None:
        """Drop the waiting tasks, and kill busy workers so that Ctrl-C need not wait for them."""
        self._is_closed = True
        for worker in self._busy.copy():
            worker._process.kill()
        self.threads.shutdown(cancel_futures=True)
        self.size = 0
        self.end_spare_workers()


def serve() -> None:
    """A worker's main loop. It ends when the parent closes the pipe or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _results.append(os.fdopen(os.dup(sys.stdout.fileno()), "wb"))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A stray print must not enter the pipe.
    while True:
        try:
            function, argument = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):  # The parent ended, perhaps mid-message.
            return
        try:
            result = function(argument)
        except SteadydetError as error:
            result = error
        except MemoryError:
            result = MemoryError()
        except Exception:
            result = WorkerFailedError(f"A worker process failed:\n{traceback.format_exc()}")
        _send(result)


def tell_parent(message: str) -> None:
    """In a worker, send a note to the reporter of the call that is running."""
    _send(_Note(message))


def _send(value: object) -> None:
    for pipe in _results:
        try:
            pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
            pipe.flush()
        except OSError:  # Not BrokenPipeError: Windows reports an invalid argument instead.
            os._exit(0)  # An ordinary exit would try the write again, and complain.
