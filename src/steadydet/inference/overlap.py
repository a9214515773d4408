"""Keep a GPU busy with a list of photos, by decoding and finishing them on other threads.

The work goes in rounds, and every thread is idle between rounds. That is when the spare RAM is
measured and the caller's code runs. A photo that fails to decode, or has no room, waits until the
earlier photos are done. It is then processed alone, as every photo is on a CPU.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Generic, TypeVar

from steadydet.core.cores import usable_cores
from steadydet.data.pixels.photo import Photo, any_size
from steadydet.inference.detecting import Decoded, Finder, Need, ViewDetections
from steadydet.runtime.governor import Phase
from steadydet.runtime.stop import Interrupted

Item = TypeVar("Item")
Result = TypeVar("Result")
_BATCHES_IN_A_ROUND = 2  # More than one, so that photos of mixed shapes find their like.
_MOST_DECODERS = 4


@dataclass(frozen=True)
class Steps(Generic[Item, Result]):
    """The caller's work on each item. Only `finish` runs on another thread, in the items' order."""

    photo: Callable[[Item], Photo | None]  # None for an item that must be done alone.
    alone: Callable[[Item], Result]  # All the work for one item.
    finish: Callable[[Item, ViewDetections], Result]
    finishing_bytes: Callable[[Photo], int] = lambda photo: 0
    begin: Callable[[Item], None] = lambda item: None  # Called when the model reaches the item.


@dataclass
class _Task(Generic[Item]):
    """An item that has been given room. Each round takes it one stage further."""

    item: Item
    photo: Photo
    need: Need
    finishing_bytes: int
    decoded: Decoded | None = None
    views: ViewDetections | None = None


def overlapped(
    items: Iterable[Item], steps: Steps[Item, Result], finder: Finder
) -> Generator[Result, None, None]:
    """Yields one result for each item, in order."""
    if finder.context.governor.device.vram_budget:
        yield from _Rounds(iter(items), steps, finder).results()
    else:  # The model needs all of a CPU's cores.
        yield from map(steps.alone, items)


class _Rounds(Generic[Item, Result]):
    def __init__(self, items: Iterator[Item], steps: Steps[Item, Result], finder: Finder) -> None:
        self._items, self._steps, self._finder = items, steps, finder
        self._context = finder.context
        self._waiting: deque[Item] = deque()  # Items that were read, but have no room yet.
        self._decoder_count = min(max(usable_cores() - 1, 1), _MOST_DECODERS)
        self._decoders = ThreadPoolExecutor(self._decoder_count, "steadydet-decode")
        self._finisher = ThreadPoolExecutor(1, "steadydet-finish")

    def results(self) -> Iterator[Result]:
        try:
            while self._has_more():
                yield from self._rounds()
                if self._has_more():
                    yield self._steps.alone(self._waiting.popleft())
        finally:
            self._finisher.shutdown(cancel_futures=True)
            self._decoders.shutdown(cancel_futures=True)

    def _rounds(self) -> Iterator[Result]:
        """Run rounds until every admitted item is done, and the next item cannot be admitted."""
        decoded: list[_Task[Item]] = []
        detected: list[_Task[Item]] = []
        admitted, admits, failure = self._admit([]), True, None
        while admitted or decoded or detected:
            with any_size():
                decoding = [self._decoders.submit(self._decode, task) for task in admitted]
                finishing = self._start_finishing(detected)
                detected, error = self._detect(decoded)
                wait(decoding)
                wait(finishing)
            yield from (future.result() for future in finishing)
            self._context.governor.review(Phase.EVALUATION)
            failure = failure or error  # The error is raised after the results that precede it.
            decoded = [] if failure else self._take_decoded(admitted)
            admits = admits and not failure and len(decoded) == len(admitted)
            admitted = self._admit(decoded + detected) if admits else []
        if failure:
            raise failure

    def _has_more(self) -> bool:
        if not self._waiting:
            self._waiting.extend(islice(self._items, 1))
        return bool(self._waiting)

    def _admit(self, under_way: list[_Task[Item]]) -> list[_Task[Item]]:
        """Take the next items, as many as fit beside the tasks that are under way."""
        admitted: list[_Task[Item]] = []
        views = _BATCHES_IN_A_ROUND * self._context.governor.pace.eval_batch
        while views > 0 and self._has_more() and (photo := self._steps.photo(self._waiting[0])):
            need, finishing_bytes = self._finder.need(photo), self._steps.finishing_bytes(photo)
            task = _Task(self._waiting[0], photo, need, finishing_bytes)
            if self._peak_bytes([*admitted, task], under_way) > self._context.spare_ram():
                break
            self._waiting.popleft()
            admitted.append(task)
            views -= need.views
        return admitted

    def _peak_bytes(self, new: list[_Task[Item]], under_way: list[_Task[Item]]) -> int:
        decoding = sorted(task.need.decoding_bytes for task in new)[-self._decoder_count :]
        held = sum(task.need.held_bytes for task in new + under_way)
        return held + sum(decoding) + max(task.finishing_bytes for task in new + under_way)

    def _decode(self, task: _Task[Item]) -> None:
        with suppress(Exception):  # The item is later processed alone, which reports the error.
            if not self._context.stop.interruption():
                task.decoded = self._finder.decode(task.photo)

    def _take_decoded(self, admitted: list[_Task[Item]]) -> list[_Task[Item]]:
        """The tasks before the first that failed to decode. The other items wait again."""
        decoded = list(takewhile(lambda task: task.decoded, admitted))
        self._waiting.extendleft(task.item for task in reversed(admitted[len(decoded) :]))
        return decoded

    def _detect(self, tasks: list[_Task[Item]]) -> tuple[list[_Task[Item]], BaseException | None]:
        """Returns the tasks that the model completed, and the error that stopped it, if any."""
        results = self._finder.detect([task.decoded for task in tasks if task.decoded])
        for done, task in enumerate(tasks):
            try:
                self._steps.begin(task.item)
                task.views, task.decoded = next(results), None
            except (Exception, Interrupted) as error:
                return tasks[:done], error
        return tasks, None

    def _start_finishing(self, tasks: list[_Task[Item]]) -> list[Future[Result]]:
        def finish(task: _Task[Item], previous: list[Future[Result]]) -> Result:
            for future in previous:
                future.result()  # After an error, nothing more is drawn or saved.
            self._context.stop.check()
            assert task.views
            return self._steps.finish(task.item, task.views)

        futures: list[Future[Result]] = []
        for task in tasks:
            futures.append(self._finisher.submit(finish, task, futures[-1:]))
        return futures
