"""Images that pass the check at the start and then fail to decode."""

from collections.abc import Iterable

import numpy as np

from steadydet.core.errors import InputError
from steadydet.data.dataset import Split
from steadydet.data.loading.sample import Sample
from steadydet.data.pixels.decode import UnreadableImageError, read_header
from steadydet.report.events import Events

_OTHERS_TRIED = 16


class UnreadableImages:
    def __init__(self, events: Events, known: Iterable[str] = ()) -> None:
        self._events = events
        self.paths = set(known)
        self._failed: dict[int, set[int]] = {}  # For each split, since this process began.

    def is_new(self, path: str) -> bool:
        """It is counted from now on."""
        count = len(self.paths)
        self.paths.add(path)
        return len(self.paths) > count

    def note(self, sample: Sample, split: Split, consequence: str) -> None:
        """Name each file once. Raises InputError if the fault is the whole set's."""
        path, failed = str(sample.job.path), self._failed.setdefault(id(split), set())
        if sample.job.image in failed:
            return
        failed.add(sample.job.image)
        if 2 * len(failed) > len(split) or _mostly_gone(split):
            raise InputError(
                f"Most images of {split.source} cannot be read, such as {path} ({sample.fault}). "
                "Check that their drive is still there and the files are whole, "
                "then repeat the command."
            )
        if self.is_new(path):
            self._events.emit(
                "unreadable_image",
                path=path,
                message=f"Cannot decode {path} ({sample.fault}); {consequence}. "
                f"Unreadable images so far: {len(self.paths):,}.",
            )


def _mostly_gone(split: Split) -> bool:
    tried = np.unique(np.linspace(0, len(split) - 1, _OTHERS_TRIED).astype(np.int64))
    gone = 0
    for image in split.images[tried]:
        try:
            read_header(split.path(image))
        except UnreadableImageError:
            gone += 1
    return 2 * gone > len(tried)
