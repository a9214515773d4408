"""How every layer sends messages to the user, without knowing where they are shown."""

from collections.abc import Callable
from typing import Any


class Reporter:
    """This class shows nothing. `report.events.Events` is the subclass that commands use."""

    def note(self, message: str) -> None:
        """Show a message on the terminal, and keep it in the run's log."""
        self.emit("note", message=message)

    def problem(self, message: str) -> None:
        """A note that sums up one kind of fault in the data. `check` lists faults separately."""
        self.note(message)

    def line(self, message: str) -> None:
        """Show a message on the terminal only. Use it where the number of messages has no limit."""

    def progress(self, message: str) -> None:
        """Replace the terminal's live line. It is cheap enough to call for every image."""

    def emit(self, kind: str, **fields: Any) -> None:
        """Record an event. Its `message` field, if it has one, is also shown."""


SILENT = Reporter()


class NotesTo(Reporter):
    """Hands each note to a function, and passes progress on to `reporter`."""

    def __init__(self, take_note: Callable[[str], None], reporter: Reporter = SILENT) -> None:
        self._take_note, self._reporter = take_note, reporter

    def note(self, message: str) -> None:
        self._take_note(message)

    def progress(self, message: str) -> None:
        self._reporter.progress(message)
