"""Images that pass the check at the start and then fail to decode."""

from collections.abc import Iterable

from steadydet.data.sample import Sample
from steadydet.report.events import Events


class UnreadableImages:
    def __init__(self, events: Events, known: Iterable[str] = ()) -> None:
        self._events = events
        self.paths = set(known)

    def note(self, sample: Sample, consequence: str) -> None:
        """Name each file once."""
        path = str(sample.job.path)
        if path not in self.paths:
            self.paths.add(path)
            self._events.emit(
                "unreadable_image",
                path=path,
                message=f"Cannot decode {path} ({sample.fault}); {consequence}. "
                f"Unreadable images so far: {len(self.paths):,}.",
            )
