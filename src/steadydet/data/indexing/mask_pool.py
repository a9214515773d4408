"""Convert masks in a few subprocesses, whose memory all goes back when indexing ends."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from steadydet.core.cores import usable_cores
from steadydet.core.sizes import MIB
from steadydet.data.indexing.record_masks import Converted, MaskJob, convert_masks
from steadydet.data.worker import Worker, WorkerDiedError

_START_AFTER_PIXELS = 200_000_000  # Less is done here in the time that workers take to start.
_POOL_BYTES = 220 * MIB  # No memory watch runs yet.
_WORKER_BYTES = 30 * MIB


class MaskPool:
    def __init__(self) -> None:
        self._pixels = 0
        self._threads: ThreadPoolExecutor | None = None  # One waits on each worker's pipe.
        self._workers: list[Worker] = []
        self._idle: deque[Worker] = deque()
        self._sized_for = 0

    @property
    def backlog(self) -> int:
        """How many jobs to keep waiting, so that no worker idles."""
        return 4 * len(self._workers)

    def submit(self, job: MaskJob) -> Future[Converted]:
        pixels = job.size[0] * job.size[1]
        self._pixels += pixels * len(job.spans)
        if self._pixels > _START_AFTER_PIXELS and pixels > self._sized_for:
            self._sized_for = pixels
            self._resize(min(usable_cores(), _POOL_BYTES // (_WORKER_BYTES + job.bitmap_bytes())))
        if self._threads:
            return self._threads.submit(self._convert, job)
        done: Future[Converted] = Future()
        done.set_result(convert_masks(job))
        return done

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        if self._threads:
            self._threads.shutdown()
        self._threads, self._workers, self._idle = None, [], deque()

    def _resize(self, count: int) -> None:
        """Larger images get fewer workers. With room for only one, this process does the work."""
        if self._threads:
            if count >= len(self._workers):
                return
            self._threads.shutdown()
            self.close()
        if count < 2:
            return
        try:
            for _ in range(count):
                self._workers.append(Worker())
        except OSError:  # There is no room for another process.
            self.close()
            return
        self._idle.extend(self._workers)
        self._threads = ThreadPoolExecutor(count, "steadydet-masks")

    def _convert(self, job: MaskJob) -> Converted:
        worker = self._idle.pop()
        try:
            return worker.call(convert_masks, job)
        except (WorkerDiedError, ValueError) as error:  # The second is a dead worker's pipe.
            fault = (
                f"a worker died ({error}) on its masks, perhaps for lack of memory. "
                "Repeat the command, which goes on from here."
            )
            return Converted([], [], fault)
        finally:
            self._idle.append(worker)
