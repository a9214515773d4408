"""Export in a child process, which is ended before it passes the RAM budget. Imports no torch.

Neither the tracer nor onnxruntime can be stopped from inside, and both keep memory afterwards.
"""

import os
import threading
from contextlib import closing, suppress
from typing import Any

import psutil

from steadydet.core.errors import DoesNotFitError, SteadydetError
from steadydet.core.host_settings import dedicate_process
from steadydet.core.reporter import Reporter
from steadydet.core.sizes import MIB, format_bytes
from steadydet.data.worker import Worker, WorkerDiedError, tell_parent
from steadydet.inference.export_task import ExportTask
from steadydet.memory.usage import process_bytes
from steadydet.report.events import Events
from steadydet.runtime.forecast import limit_and_fix, sufficient_budget

_ENDED_AT_SHARE = 0.95  # The rest allows for growth between two readings.
_READING_SECONDS = 0.002
_READINGS_PER_SEARCH = 100  # Listing processes costs far more than measuring one.
_RAISE_BY = 1.4  # An export that was ended has not shown how much it needs.


def export_within(task: ExportTask, reporter: Reporter) -> dict[str, Any]:
    ram = task.ram
    with closing(Worker()) as worker:
        cap = _Cap(worker.pid, _ENDED_AT_SHARE * ram.bytes - task.parent_bytes)
        try:
            with closing(cap):
                facts = worker.call(_export, task, reporter)
        except (WorkerDiedError, MemoryError) as error:
            if not (cap.was_reached or getattr(error, "was_killed", True)):
                raise SteadydetError(
                    f"Exporting crashed ({error}), so nothing was written."
                ) from None
            need = int(_RAISE_BY * (task.parent_bytes + cap.peak))
            (limit, fix), enough = limit_and_fix(ram), sufficient_budget(need, ram.total)
            raise DoesNotFitError(
                f"Not enough RAM: exporting ended at {format_bytes(task.parent_bytes + cap.peak)}, "
                f"with {limit}, so nothing was written. {fix} --ram {enough // MIB}M.",
                {"ram_bytes": need, "suggested_ram_bytes": enough},
            ) from None
    return facts | {"peak_ram_bytes": task.parent_bytes + cap.peak}


def _export(task: ExportTask) -> dict[str, Any]:
    """Runs in the child."""

    def end_with_parent() -> None:
        with suppress(psutil.Error):
            psutil.Process(task.parent_pid).wait()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    dedicate_process()
    from steadydet.inference.export_job import write_onnx

    events = Events(quiet=True)
    events.listeners.append(lambda event: tell_parent(event["message"]))
    return write_onnx(task, events)


class _Cap:
    """Kills a process when it holds more than `limit`. A Windows venv runs Python as its child."""

    def __init__(self, pid: int, limit: float) -> None:
        self._process, self._limit = psutil.Process(pid), limit
        self.peak, self.was_reached = 0, False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="steadydet-cap", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        family, readings = [self._process], 0
        while not (self.was_reached or self._stop.wait(_READING_SECONDS)):
            if (readings := readings + 1) % _READINGS_PER_SEARCH == 0:
                with suppress(psutil.Error):
                    family = [self._process, *self._process.children(recursive=True)]
            self.peak = max(self.peak, sum(map(process_bytes, family)))
            self.was_reached = self.peak > self._limit
        for member in family:
            with suppress(psutil.Error):
                member.kill()
