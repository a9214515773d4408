"""Keep a GPU busy with a list of photos: the next are decoded and the last finished meanwhile.

The work goes in rounds, and no thread works between two. So the spare RAM can be measured then,
and the caller's code never runs beside ours. A photo that fails or has no room waits until
those before it are done, and is then done alone, as on a CPU.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Generic, TypeVar

from steadydet.core.cores import usable_cores
from steadydet.data.pixels.photo import Photo, any_size
from steadydet.inference.detecting import Decoded, Finder, Found, Need
from steadydet.runtime.governor import Phase
from steadydet.runtime.stop import Interrupted

Item = TypeVar("Item")
Result = TypeVar("Result")
_BATCHES_IN_A_ROUND = 2  # More than one, so that photos of mixed shapes find their like.
_MOST_DECODERS = 4


@dataclass(frozen=True)
class Steps(Generic[Item, Result]):
    """What the caller does with its items. Only `finish` runs on another thread, in order."""

    photo: Callable[[Item], Photo | None]  # None for an item that must be done alone.
    alone: Callable[[Item], Result]  # All the work for one item.
    finish: Callable[[Item, Found], Result]
    finishing_bytes: Callable[[Photo], int] = lambda photo: 0
    begin: Callable[[Item], None] = lambda item: None  # Called as the model turns to it.


@dataclass(frozen=True)
class _Admitted(Generic[Item]):
    item: Item
    photo: Photo
    need: Need
    finishing_bytes: int


def overlapped(
    items: Iterable[Item], steps: Steps[Item, Result], finder: Finder, room: Callable[[], int]
) -> Generator[Result, None, None]:
    """One result for each item, in order. `room` gives the spare bytes of RAM."""
    if finder.means.governor.device.vram_budget:
        yield from _Rounds(iter(items), steps, finder, room).results()
    else:  # The model needs all of a CPU's cores.
        yield from map(steps.alone, items)


class _Rounds(Generic[Item, Result]):
    def __init__(
        self,
        items: Iterator[Item],
        steps: Steps[Item, Result],
        finder: Finder,
        room: Callable[[], int],
    ) -> None:
        self._items, self._steps, self._finder, self._room = items, steps, finder, room
        self._governor, self._stop = finder.means.governor, finder.means.stop
        self._waiting: deque[Item] = deque()  # Taken from `items`, and not admitted.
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
        """Ends when all that was admitted is done, and the next item cannot be."""
        decoded: list[tuple[_Admitted[Item], Decoded]] = []
        detected: list[tuple[_Admitted[Item], Found]] = []
        admitted, admits, failure = self._admit([]), True, None
        while admitted or decoded or detected:
            with any_size():
                decoding = [self._decoders.submit(self._decode, one.photo) for one in admitted]
                finishing = self._start_finishing(detected)
                detected, error = self._detect(decoded)
                wait(decoding)
                wait(finishing)
            yield from (future.result() for future in finishing)
            self._governor.review(Phase.EVALUATION)
            failure = failure or error  # It is raised after the results that came before it.
            decoded = [] if failure else self._take_decoded(admitted, decoding)
            admits = admits and not failure and len(decoded) == len(admitted)
            admitted = self._admit([one for one, _ in (*decoded, *detected)]) if admits else []
        if failure:
            raise failure

    def _has_more(self) -> bool:
        if not self._waiting:
            self._waiting.extend(islice(self._items, 1))
        return bool(self._waiting)

    def _admit(self, under_way: list[_Admitted[Item]]) -> list[_Admitted[Item]]:
        """The next items, as far as they fit beside those that are under way."""
        admitted: list[_Admitted[Item]] = []
        views = _BATCHES_IN_A_ROUND * self._governor.pace.eval_batch
        while views > 0 and self._has_more() and (photo := self._steps.photo(self._waiting[0])):
            need, finishing_bytes = self._finder.need(photo), self._steps.finishing_bytes(photo)
            one = _Admitted(self._waiting[0], photo, need, finishing_bytes)
            if self._peak_bytes([*admitted, one], under_way) > self._room():
                break
            self._waiting.popleft()
            admitted.append(one)
            views -= need.views
        return admitted

    def _peak_bytes(self, new: list[_Admitted[Item]], under_way: list[_Admitted[Item]]) -> int:
        decoding = sorted(one.need.decoding_bytes for one in new)[-self._decoder_count :]
        held = sum(one.need.held_bytes for one in new + under_way)
        return held + sum(decoding) + max(one.finishing_bytes for one in new + under_way)

    def _decode(self, photo: Photo) -> Decoded | None:
        """None if it fails. Done alone, it is then tried again or reported."""
        try:
            return None if self._stop.interruption() else self._finder.decode(photo)
        except Exception:
            return None

    def _take_decoded(
        self, admitted: list[_Admitted[Item]], decoding: list[Future[Decoded | None]]
    ) -> list[tuple[_Admitted[Item], Decoded]]:
        """Those before the first that failed. The others wait again."""
        images = list(takewhile(bool, (future.result() for future in decoding)))
        self._waiting.extendleft(one.item for one in reversed(admitted[len(images) :]))
        return list(zip(admitted, filter(None, images), strict=False))

    def _detect(
        self, decoded: list[tuple[_Admitted[Item], Decoded]]
    ) -> tuple[list[tuple[_Admitted[Item], Found]], BaseException | None]:
        """What was found, and any error that cut it short."""
        results, detected = self._finder.detect([image for _, image in decoded]), []
        try:
            for one, _ in decoded:
                self._steps.begin(one.item)
                detected.append((one, next(results)))
        except (Exception, Interrupted) as error:
            return detected, error
        return detected, None

    def _start_finishing(
        self, detected: list[tuple[_Admitted[Item], Found]]
    ) -> list[Future[Result]]:
        def finish(item: Item, found: Found, previous: list[Future[Result]]) -> Result:
            for future in previous:
                future.result()  # After an error, nothing more is drawn or saved.
            self._stop.check()
            return self._steps.finish(item, found)

        futures: list[Future[Result]] = []
        for one, found in detected:
            futures.append(self._finisher.submit(finish, one.item, found, futures[-1:]))
        return futures
