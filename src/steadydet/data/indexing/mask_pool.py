"""Convert masks in a few subprocesses, so that all their memory is freed when indexing ends."""

from concurrent.futures import Future

from steadydet.core.cores import usable_cores
from steadydet.core.errors import first_line
from steadydet.core.sizes import MIB
from steadydet.data.indexing.record_masks import Converted, MaskJob, convert_masks
from steadydet.data.worker import WorkerDiedError, WorkerPool

_START_AFTER_PIXELS = 200_000_000  # Converting fewer takes less time than starting the workers.
_POOL_BYTES = 220 * MIB  # A fixed limit, because nothing watches memory during indexing.
_WORKER_BYTES = 30 * MIB


class MaskPool:
    def __init__(self) -> None:
        self._pool = WorkerPool(0, "masks")
        self._submitted_pixels = self._largest_image = 0

    @property
    def backlog(self) -> int:
        """How many jobs to keep waiting, so that no worker idles."""
        return 4 * self._pool.size

    def submit(self, job: MaskJob) -> Future[Converted]:
        pixels = job.size[0] * job.size[1]
        self._submitted_pixels += pixels * len(job.spans)
        if self._submitted_pixels > _START_AFTER_PIXELS and pixels > self._largest_image:
            self._largest_image = pixels
            self._resize(min(usable_cores(), _POOL_BYTES // (_WORKER_BYTES + job.bitmap_bytes())))
        if self._pool.size:
            return self._pool.threads.submit(self._convert, job)
        done: Future[Converted] = Future()
        done.set_result(convert_masks(job))
        return done

    def close(self) -> None:
        self._pool.close()

    def _resize(self, count: int) -> None:
        """Larger images get fewer workers. With room for only one, this process does the work."""
        if not 0 < self._pool.size <= count:
            self._pool.threads.shutdown()  # Let the submitted jobs finish first.
            self._pool.close()
            self._pool = WorkerPool(count if count > 1 else 0, "masks")

    def _convert(self, job: MaskJob) -> Converted:
        try:
            return self._pool.call(convert_masks, job)
        except OSError:  # There is no room for another process, so convert in this one.
            self._pool.size = 0
            return convert_masks(job)
        except (WorkerDiedError, MemoryError) as error:
            fault = (
                f"a worker died ({first_line(error)}) while converting its masks, perhaps for lack "
                "of memory. Repeat the command to continue from this record."
            )
            return Converted([], [], fault)
