"""Follow a run from outside, and hand out its newest checkpoint until it ends. Imports no torch."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from steadydet.core.errors import InputError
from steadydet.core.reporter import Reporter
from steadydet.report.events import FINISHED_STATUSES
from steadydet.report.text import duration
from steadydet.run_folder.folder import Record, RunFolder
from steadydet.run_folder.watch_link import Beat, Listener, Verdict, WatchFolder

_POLL_SECONDS = 0.25
_LONGEST_WAIT_FOR_A_START = 3600.0
_USES = "the run's best checkpoint and its patience"


class Watch:
    def __init__(self, run: Path, reporter: Reporter) -> None:
        self.folder, self._reporter = RunFolder(run), reporter
        self._files = WatchFolder(run)
        self._trainer = Listener(self._files.trainer)
        self._beat: Beat | None = None
        self._yardstick, self._saw_running = "", False

    def wait_for_start(self) -> Record:
        """Wait for the run's record, so that the run and its watcher can start in either order."""
        path, deadline = self.folder.path, time.monotonic() + _LONGEST_WAIT_FOR_A_START
        if path.is_file() or path.parent.name == "checkpoints":
            raise InputError(f"--watch follows a run folder, and {path} is not one.")
        has_announced = False
        while not ((record := self.folder.read()) and (path / "config.yaml").exists()):
            if not has_announced:
                self._reporter.note(f"Waiting for a run to start in {path}. Ctrl-C ends this.")
                if any(path.glob("*.index")):
                    self._reporter.note("TensorFlow checkpoints in that folder cannot be scored.")
                has_announced = True
            if time.monotonic() > deadline:
                waited = duration(_LONGEST_WAIT_FOR_A_START)
                raise InputError(f"No run started in {path} within {waited}. Check the path.")
            time.sleep(_POLL_SECONDS)
        return record

    @contextmanager
    def feeding(self, yardstick: str) -> Iterator[None]:
        """Send scores to the run during this block, if they measure what the run's scores do."""
        record, self._trainer = self._record(), Listener(self._files.trainer)
        with ExitStack() as stack:
            if not (obstacle := self._become_feeder(record, yardstick, stack)):
                beat = Beat(self._files.watcher, yardstick=yardstick, scoring=None)
                self._beat, self._yardstick = stack.enter_context(beat), yardstick
            self._reporter.note(obstacle or f"The scores count toward {_USES}.")
            yield

    def steps(self, pause: float) -> Iterator[int]:
        """Yield the newest checkpoint's step each time, so that there is never a backlog."""
        last, not_before = 0, 0.0
        while True:
            # Look for the end first, or a last checkpoint saved in between would be missed.
            ended = self._has_ended(self._record())
            kept = self._record().kept
            is_wanted = ended or (self._trainer.listen() or {}).get("waiting")
            if kept and kept[-1] != last and (is_wanted or time.monotonic() >= not_before):
                self._claim(last := kept[-1])
                yield last
                self._claim(None)
                not_before = time.monotonic() + pause
            elif ended:
                return
            else:
                time.sleep(_POLL_SECONDS)

    def post(self, step: int, result: dict[str, Any], seconds: float) -> None:
        if self._beat:
            try:
                self._files.post(
                    Verdict(step=step, yardstick=self._yardstick, seconds=seconds, result=result)
                )
            except OSError as error:
                self._reporter.note(
                    f"Could not tell the run the score of step {step:,} ({error.strerror})."
                )
                self._beat.tell(yardstick=None)  # Keeps the run from waiting for this watcher.
                self._beat = None

    def is_kept(self, step: int) -> bool:
        return step in self._record().kept

    def status(self) -> str:
        status = self._record().status
        return "killed" if status == "running" else status

    def _claim(self, step: int | None) -> None:
        if self._beat:
            self._beat.tell(scoring=step)

    def _become_feeder(self, record: Record, yardstick: str, stack: ExitStack) -> str | None:
        """Take the watcher's lock, or return why this watcher's scores cannot count."""
        if record.status in FINISHED_STATUSES and self._has_ended(record):
            return "The run has ended, so only its last checkpoint is scored."
        not_counted = f"so these scores do not count toward {_USES}."
        if record.yardstick not in (None, yardstick):
            return f"These images or settings are not those of the run's validation, {not_counted}"
        try:
            self._files.path.mkdir(exist_ok=True)
            stack.enter_context(FileLock(self._files.lock, timeout=1))
        except Timeout:
            return f"Another watcher feeds this run, {not_counted}"
        except OSError as error:
            return f"Cannot write in {self._files.path} ({error.strerror}), {not_counted}"
        return None

    def _record(self) -> Record:
        if (record := self.folder.read()) is None:
            raise InputError(f"The run in {self.folder.path} is gone. Was it moved or deleted?")
        return record

    def _has_ended(self, record: Record) -> bool:
        self._trainer.listen()
        self._saw_running |= record.status == "running"
        # A run that had stopped before this watcher came may be about to resume.
        has_stopped = record.status != "running" and self._saw_running
        # A free lock alone proves nothing: some shared drives keep locks to one machine.
        seems_over = record.status in FINISHED_STATUSES or has_stopped or self._trainer.is_silent
        return seems_over and not self.folder.is_locked()
