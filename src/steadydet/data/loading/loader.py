"""Load samples ahead of their use, in order, with the queue bounded in bytes."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from steadydet.core.errors import DoesNotFitError
from steadydet.core.reporter import Reporter
from steadydet.data.loading.sample import NO_ROOM, Sample, SamplePlan, failed_sample, load_if_room
from steadydet.data.loading.tiling import TILES_PER_VISIT
from steadydet.data.pixels.embedded import ImageFile
from steadydet.data.worker import Result, WorkerDiedError, WorkerFailedError, WorkerPool

_MAX_QUEUED = 1024  # Each queued sample costs a few KiB that `SamplePlan.nbytes` leaves out.
_TRIES = 3


class Loader:
    """With no workers, a sample is loaded in this process when it is asked for."""

    def __init__(self, workers: int, prefetch_bytes: int, reporter: Reporter) -> None:
        self._prefetch_bytes, self._reporter = prefetch_bytes, reporter
        self._pool = WorkerPool(workers, "loader")
        self._deaths: deque[str] = deque()  # Messages from the pool's threads, not yet reported.

    def stream(self, plans: Iterable[SamplePlan]) -> Generator[Sample, None, None]:
        queue: deque[tuple[int, Future[list[Sample]]]] = deque()  # Each job with its bytes.
        queued_bytes = 0
        upcoming = _jobs(plans)
        job = next(upcoming, None)
        try:
            while job or queue:
                while job:
                    nbytes = sum(plan.nbytes for plan in job)
                    if not self._has_room(len(queue), queued_bytes + nbytes):
                        break
                    queue.append((nbytes, self._pool.threads.submit(self._load_in_worker, job)))
                    queued_bytes += nbytes
                    job = next(upcoming, None)
                if queue:
                    nbytes, future = queue.popleft()
                    queued_bytes -= nbytes
                    samples = future.result()
                else:
                    assert job
                    samples, job = load_if_room(job), next(upcoming, None)
                while self._deaths:
                    self._reporter.emit("worker", message=self._deaths.popleft())
                yield from samples
        finally:
            for _, future in queue:
                future.cancel()

    def offload(
        self, function: Callable[[Any], Result], argument: object, path: ImageFile
    ) -> Future[Result | None]:
        """Give a worker other work on an image. If the result is None, the caller must do it."""

        def task() -> Result | None:
            with suppress(OSError, MemoryError, WorkerDiedError):
                return self._call(function, argument, path, 1) if self._pool.size else None
            return None

        return self._pool.threads.submit(task)

    def resize(self, workers: int, prefetch_bytes: int) -> None:
        """Open streams continue without a gap. There are never more workers than at the start."""
        self._pool.size, self._prefetch_bytes = workers, prefetch_bytes
        self._pool.end_spare_workers()

    def close(self) -> None:
        self._pool.close()

    def _has_room(self, count: int, nbytes: int) -> bool:
        # An empty queue takes any sample, however large, or loading would stop.
        fits = count == 0 or (count < _MAX_QUEUED and nbytes <= self._prefetch_bytes)
        return self._pool.size > 0 and fits

    def _load_in_worker(self, job: list[SamplePlan]) -> list[Sample]:
        if not self._pool.size:  # The workers were given up after this job was queued.
            return load_if_room(job)
        path = job[0].first.path
        try:
            return self._call(load_if_room, job, path, _TRIES)
        except OSError:  # There is no room for another process.
            return [failed_sample(plan, NO_ROOM) for plan in job]
        except WorkerDiedError as death:
            if death.crashed:
                return [failed_sample(plan, _crash_cause(plan)) for plan in job]
            cause = f"{_TRIES} workers in a row ended ({death}) while loading {path}"
            if death.was_killed:
                raise DoesNotFitError(
                    f"{cause}, as the system ends them when RAM runs out. Close other programs, "
                    "or use a lower --ram, and repeat the command."
                ) from None
            raise WorkerFailedError(f"{cause}. --set workers=0 loads without them.") from None

    def _call(
        self, function: Callable[[Any], Result], argument: object, path: ImageFile, tries: int
    ) -> Result:
        """Raises the last WorkerDiedError if every try ends its worker."""
        for attempt in range(tries):
            try:
                # A retry starts a new worker: whatever killed one may have killed the idle ones.
                return self._pool.call(function, argument, fresh=attempt > 0)
            except WorkerDiedError as error:
                self._deaths.append(f"A loader worker died ({error}) at {path}; replaced it.")
                death = error
        raise death


def _crash_cause(plan: SamplePlan) -> str:
    """A crash does not say which of a sample's images caused it."""
    others = {str(each.path) for each in plan.placements} - {str(plan.first.path)}
    mixed = f", or one mixed with it ({', '.join(sorted(others))})," * bool(others)
    return f"it{mixed} crashes the decoder"


def _jobs(plans: Iterable[SamplePlan]) -> Iterator[list[SamplePlan]]:
    """Each plan is a job, but for consecutive tiles of one image, which are decoded together."""
    tiles: list[SamplePlan] = []
    for plan in plans:
        if tiles and (len(tiles) == TILES_PER_VISIT or plan.first.image != tiles[0].first.image):
            yield tiles
            tiles = []
        if plan.first.is_tile:
            tiles.append(plan)
        else:
            yield [plan]
    if tiles:
        yield tiles
