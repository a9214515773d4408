"""Load samples ahead of their use, in order, with the queue bounded in bytes."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from steadydet.core.reporter import Reporter
from steadydet.data.loading.sample import NO_ROOM, Job, Sample, failed_sample, load_if_room
from steadydet.data.pixels.embedded import ImageFile
from steadydet.data.worker import Result, Worker, WorkerDiedError

_MAX_QUEUED = 1024  # Each queued job costs a few KiB that `Job.nbytes` leaves out.
_TRIES = 3


class Loader:
    """With no workers, a sample is loaded in this process when it is asked for."""

    def __init__(self, workers: int, prefetch_bytes: int, reporter: Reporter) -> None:
        self.workers, self.prefetch_bytes, self._reporter = workers, prefetch_bytes, reporter
        # One thread waits on each busy worker's pipe.
        self._threads = ThreadPoolExecutor(max(workers, 1), "steadydet-loader")
        self._idle: deque[Worker] = deque()
        self._deaths: deque[str] = deque()

    def stream(self, jobs: Iterable[Job]) -> Generator[Sample, None, None]:
        queue: deque[tuple[Job, Future[Sample]]] = deque()
        queued_bytes = 0
        upcoming = iter(jobs)
        job = next(upcoming, None)
        try:
            while job is not None or queue:
                while job is not None and self._has_room(len(queue), queued_bytes + job.nbytes):
                    queue.append((job, self._threads.submit(self._load_in_worker, job)))
                    queued_bytes += job.nbytes
                    job = next(upcoming, None)
                if queue:
                    first, future = queue.popleft()
                    queued_bytes -= first.nbytes
                    sample = future.result()
                else:
                    assert job is not None
                    sample, job = load_if_room(job), next(upcoming, None)
                while self._deaths:
                    self._reporter.note(self._deaths.popleft())
                yield sample
        finally:
            for _, future in queue:
                future.cancel()

    def offload(
        self, function: Callable[[Any], Result], job: object, path: ImageFile
    ) -> Future[Result | None]:
        """Have a worker do other work on an image. None means that the caller must do it."""
        return self._threads.submit(self._offload, function, job, path)

    def resize(self, workers: int, prefetch_bytes: int) -> None:
        """Open streams go on without a gap. There are never more workers than at the start."""
        self.workers, self.prefetch_bytes = workers, prefetch_bytes
        self._end_idle_workers(keep=workers)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._end_idle_workers(keep=0)

    def _end_idle_workers(self, keep: int) -> None:
        with contextlib.suppress(IndexError):  # Another thread took the last one.
            while len(self._idle) > keep:
                self._idle.pop().close()

    def _free_worker(self) -> Worker:
        try:
            return self._idle.pop()
        except IndexError:
            return Worker()

    def _has_room(self, count: int, nbytes: int) -> bool:
        # One sample at a time may always pass, however large it is.
        fits = count == 0 or (count < _MAX_QUEUED and nbytes <= self.prefetch_bytes)
        return self.workers > 0 and fits

    def _load_in_worker(self, job: Job) -> Sample:
        if not self.workers:  # It was queued before they were shed.
            return load_if_room(job)
        try:
            sample = self._call(load_if_room, job, job.path, _TRIES)
        except OSError:  # There is no room for another process.
            return failed_sample(job, NO_ROOM)
        return sample or failed_sample(job, "decoding it kills the worker")

    def _offload(
        self, function: Callable[[Any], Result], job: object, path: ImageFile
    ) -> Result | None:
        with contextlib.suppress(OSError):
            return self._call(function, job, path, 1) if self.workers else None
        return None

    def _call(
        self, function: Callable[[Any], Result], job: object, path: ImageFile, tries: int
    ) -> Result | None:
        for attempt in range(tries):
            # Idle workers may have been killed too, and the image must not take the blame.
            worker = Worker() if attempt else self._free_worker()
            try:
                result = worker.call(function, job)
            except WorkerDiedError as error:
                self._deaths.append(f"A loader worker died ({error}) at {path}; replaced it.")
            else:
                self._idle.append(worker)
                self._end_idle_workers(keep=self.workers)
                return result
        return None
