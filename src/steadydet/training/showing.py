"""Keep a run's report.html, TensorBoard file and trackers fresh. No failure here ends the run."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from steadydet.core.errors import first_line
from steadydet.core.files import whole_file
from steadydet.core.sizes import MIB, format_bytes
from steadydet.data.loading.sample import Sample
from steadydet.memory.allocator import release_free_memory
from steadydet.memory.machine import tightest_limit
from steadydet.memory.usage import held_bytes
from steadydet.metrics.diagnosis import Diagnosis
from steadydet.metrics.scorer import Scorer
from steadydet.report.drawing.examples import as_base64, training_input
from steadydet.report.page import DRAWING_BYTES
from steadydet.report.tracking.tensorboard import TensorBoard
from steadydet.report.tracking.trackers import GRACE_SECONDS
from steadydet.run_folder.folder import Record
from steadydet.runtime.governor import Governor
from steadydet.runtime.stop import StopRequest
from steadydet.runtime.workplace import GUARDED_SHARE, Workplace
from steadydet.training.side_process import SideProcess
from steadydet.training.side_sizes import TRACKER_BYTES
from steadydet.training.startup import Ready

_DRAWING_SHARE = 0.01  # Drawing the page may take this share of the run's time.
_FIRST_DRAWING_SECONDS, _LONGEST_DRAWING_SECONDS, _CHECK_SECONDS = 30.0, 300.0, 5.0
_STOP_SECONDS = 0.1
_TRAINING_PICTURES = 3
_FOLLOW_LOG = "steadydet.report.tracking.trackers.follow"
_DRAW_PAGE = "steadydet.report.page.write.refresh_page"


class Showing:
    """Does nothing until `begin` is called, which happens only on the leading rank."""

    def __init__(self, run: Path, ready: Ready, place: Workplace) -> None:
        self._run, self._ready, self._place, self._events = run, ready, place, place.events
        self._settings = ready.assignment.config.report
        planned = ready.forecast.ram_bytes - ready.forecast.ram_parts.get("report", 0)
        self._tracker_room = GUARDED_SHARE * place.ram.bytes - planned
        self._trackers: dict[str, SideProcess] = {}
        self._board: TensorBoard | None = None
        self._draws_page = self._drew_inputs = False
        self._next_drawing = self._next_check = 0.0
        self._reported_failures: set[str] = set()

    def begin(self, step: int) -> None:
        settings, events, needed = self._settings, self._events, 0
        self._draws_page = settings.html
        self._next_drawing = time.monotonic() + min(60 * settings.minutes, _FIRST_DRAWING_SECONDS)
        for pattern in ("report.html.*.partial", "diagnostics.json.*.partial"):  # Left by a kill.
            with suppress(OSError):
                for leftover in self._run.glob(pattern):
                    leftover.unlink()
        if settings.tensorboard:
            with self._optional("start TensorBoard's file"):
                self._board = TensorBoard(self._run / "tensorboard", step, events)
                events.listeners.append(self._board.add)
        for name in (name for name in TRACKER_BYTES if getattr(settings, name)):
            with self._optional(f"start {name}"):
                if (needed := needed + TRACKER_BYTES[name]) > self._tracker_room:
                    raise MemoryError(f"raise --ram by {format_bytes(TRACKER_BYTES[name])} for it")
                (self._run / "trackers").mkdir(exist_ok=True)
                folder = os.path.abspath(self._run)
                self._trackers[name] = SideProcess(_FOLLOW_LOG, name, folder)

    def show_inputs(self, step: int, samples: Sequence[Sample]) -> None:
        """Draw a few training images in TensorBoard, once after each start."""
        if self._board and not self._drew_inputs:
            self._drew_inputs = True
            with self._optional("draw the training images"):
                names = list(map(str, self._ready.assignment.training.store.classes))
                shown = [sample for sample in samples if sample.targets][:_TRAINING_PICTURES]
                pictures = {
                    f"train_input_images/{number}": training_input(sample, names)
                    for number, sample in enumerate(shown)
                }
                self._board.add_pictures(step, pictures)

    def show_evaluation(
        self, record: Record, diagnosis: Diagnosis, scorer: Scorer, governor: Governor
    ) -> None:
        """Store diagnostics for the best step, or for the newest if a watcher scored the best."""
        evaluator = self._ready.evaluator
        assert evaluator
        board, path = self._board, self._run / "diagnostics.json"
        best = record.best.step if record.best else record.step
        will_store = best == record.step or best != _diagnosed_step(path)
        with self._optional(f"write {path}"):
            diagnostics, store = diagnosis.result(scorer.tallies), evaluator.split.store
            wanted = diagnosis.first * bool(board) + diagnosis.worst * will_store
            drawn = {
                image: evaluator.picture(example, diagnostics["threshold"], governor)
                for image, example in {each.image: each for each in wanted}.items()
            }
            if board:
                firsts = enumerate(drawn[example.image] for example in diagnosis.first)
                tagged = {f"eval_side_by_side_{n}_0": picture for n, picture in firsts if picture}
                board.add_pictures(record.step, tagged)
            if will_store:
                diagnostics["names"] = list(map(str, store.classes))
                diagnostics["worst"] = [
                    evaluator.caption(worst, diagnostics["threshold"])
                    | {"jpeg": as_base64(drawn[worst.image])}
                    for worst in diagnosis.worst
                ]
                with whole_file(path) as file:
                    json.dump({"version": 1, "step": record.step} | diagnostics, file)

    def refresh(self, stop: StopRequest) -> None:
        """Call between steps, when a step's memory is free. A stop request ends a drawing early."""
        if self._trackers and time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + _CHECK_SECONDS
            held = {name: tracker.held_bytes() for name, tracker in self._trackers.items()}
            if sum(held.values()) > self._tracker_room:
                self._end_tracker(max(held, key=held.__getitem__), "--ram has no room for it")
            for name in [name for name, tracker in self._trackers.items() if tracker.has_ended]:
                self._end_tracker(name)
        if self._draws_page and (start := time.monotonic()) >= self._next_drawing:
            self._draw(stop.check, is_running=True)
            seconds, peak = time.monotonic() - start, self._place.watch.take_recent_peak()
            self._events.emit("report", seconds=round(seconds, 3), ram_bytes=peak)
            pause = max(60 * self._settings.minutes, seconds / _DRAWING_SHARE)
            self._next_drawing = time.monotonic() + pause

    def finish(self) -> None:
        """Call after the run's last event."""
        deadline = time.monotonic() + GRACE_SECONDS
        for tracker in self._trackers.values():
            tracker.close_input()
        for name, tracker in self._trackers.items():
            if not tracker.wait(1):
                self._events.terminal.progress(f"Waiting for {name}...", force=True)
                tracker.wait(max(deadline - time.monotonic(), 0))
        self.close()
        if self._draws_page:
            self._reported_failures.clear()
            self._draw(lambda: None, is_running=False)

    def close(self) -> None:
        for name in list(self._trackers):
            self._end_tracker(name)

    def _draw(self, check: Callable[[], None], *, is_running: bool) -> None:
        with self._optional("draw report.html", f"`steadydet report {self._run}` draws it later."):
            release_free_memory()
            room = GUARDED_SHARE * self._place.ram.bytes - held_bytes()
            if min(room, tightest_limit().free - 32 * MIB) < DRAWING_BYTES:
                raise MemoryError(f"drawing takes {format_bytes(DRAWING_BYTES)} more of RAM")
            check()
            deadline = time.monotonic() + _LONGEST_DRAWING_SECONDS
            drawing = SideProcess(_DRAW_PAGE, str(self._run), is_running)
            try:
                while not drawing.wait(_STOP_SECONDS) and time.monotonic() < deadline:
                    check()
            finally:
                fault = drawing.end()
            if fault:
                raise OSError(fault)

    def _end_tracker(self, name: str, cause: str | None = None) -> None:
        if fault := self._trackers.pop(name).end():
            self._events.note(
                f"Could not send everything to {name} ({cause or fault}). The same command sends "
                "the rest, also once the run has finished."
            )

    @contextmanager
    def _optional(self, work: str, remedy: str = "The run goes on.") -> Iterator[None]:
        """Turn any failure of the block into a note, given once for each kind of `work`."""
        try:
            yield
        except Exception as error:  # Whatever went wrong, training must go on.
            if work not in self._reported_failures:
                self._reported_failures.add(work)
                cause = getattr(error, "strerror", None) or first_line(error)
                self._events.note(f"Could not {work} ({cause}). {remedy}")


def _diagnosed_step(path: Path) -> int | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads(path.read_bytes())["step"]
    return None
