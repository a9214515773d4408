"""Follow a run from outside, and hand out its newest checkpoint until it ends. Imports no torch."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from steadydet.core.errors import InputError
from steadydet.core.reporter import Reporter
from steadydet.report.text import duration
from steadydet.run_folder.folder import Record, RunFolder
from steadydet.run_folder.watch_link import Beat, Listener, Verdict, WatchFolder

_POLL_SECONDS = 0.25
_FINISHED = ("completed", "early_stopped")
_LONGEST_WAIT_FOR_A_START = 3600.0


class Watch:
    def __init__(self, run: Path, reporter: Reporter) -> None:
        self.folder, self._reporter = RunFolder(run), reporter
        self._files = WatchFolder(run)
        self._trainer = Listener(self._files.trainer)
        self._beat: Beat | None = None
        self._yardstick, self._saw_it_run = "", False

    def wait_for_start(self) -> Record:
        """The two commands can be started in either order."""
        path, deadline = self.folder.path, time.monotonic() + _LONGEST_WAIT_FOR_A_START
        if path.is_file() or path.parent.name == "checkpoints":
            raise InputError(f"--watch follows a run folder, and {path} is not one.")
        said = False
        while not ((record := self.folder.read()) and (path / "config.yaml").exists()):
            if not said:
                self._reporter.note(f"Waiting for a run to start in {path}. Ctrl-C ends this.")
                if any(path.glob("*.index")):
                    self._reporter.note(
                        "The TensorFlow checkpoints in that folder cannot be scored."
                    )
                said = True
            if time.monotonic() > deadline:
                waited = duration(_LONGEST_WAIT_FOR_A_START)
                raise InputError(f"No run started in {path} within {waited}. Check the path.")
            time.sleep(_POLL_SECONDS)
        return record

    @contextmanager
    def feeding(self, yardstick: str) -> Iterator[None]:
        """Let the run use our scores, if they measure what its own do."""
        record, self._trainer = self._record(), Listener(self._files.trainer)
        with ExitStack() as stack:
            if record.status in _FINISHED and self._has_ended(record):
                self._reporter.note("The run has ended, so only its last checkpoint is scored.")
            elif record.yardstick not in (None, yardstick):
                self._reporter.note(
                    "These images or settings are not those of the run's validation, so the "
                    "scores do not count toward its best checkpoint or its patience."
                )
            elif self._take_the_post(stack):
                beat = Beat(self._files.watcher, yardstick=yardstick, scoring=None)
                self._beat, self._yardstick = stack.enter_context(beat), yardstick
                self._reporter.note(
                    "The scores count toward the run's best checkpoint and its patience."
                )
            yield

    def steps(self, pause: float) -> Iterator[int]:
        """Each is the newest at that moment, so there is never a backlog."""
        last, not_before = 0, 0.0
        while True:
            ended = self._has_ended(self._record())  # Before the look for a last checkpoint.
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
                self._beat.tell(yardstick=None)  # So that it does not wait for us.
                self._beat = None

    def is_kept(self, step: int) -> bool:
        return step in self._record().kept

    def status(self) -> str:
        status = self._record().status
        return "killed" if status == "running" else status

    def _claim(self, step: int | None) -> None:
        if self._beat:
            self._beat.tell(scoring=step)

    def _take_the_post(self, stack: ExitStack) -> bool:
        try:
            self._files.path.mkdir(exist_ok=True)
            stack.enter_context(FileLock(self._files.lock, timeout=1))
        except Timeout:
            self._reporter.note(
                "Another watcher feeds this run, so these scores do not count toward it."
            )
        except OSError as error:
            self._reporter.note(
                f"Cannot write in {self._files.path} ({error.strerror}), so these scores do not "
                "count toward the run's best checkpoint or its patience."
            )
        else:
            return True
        return False

    def _record(self) -> Record:
        if (record := self.folder.read()) is None:
            raise InputError(f"The run in {self.folder.path} is gone. Was it moved or deleted?")
        return record

    def _has_ended(self, record: Record) -> bool:
        # Some shared drives keep locks to one machine, so a killed run must also fall silent.
        self._trainer.listen()
        self._saw_it_run |= record.status == "running"
        # One that was stopped before we came may be starting again beside us.
        has_said_so = record.status in _FINISHED or (
            record.status != "running" and self._saw_it_run
        )
        may_have = has_said_so or self._trainer.is_silent
        return may_have and not self.folder.is_locked()
