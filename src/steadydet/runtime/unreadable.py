"""Images that pass the check at the start and then fail to decode."""

from collections.abc import Iterable

import numpy as np

from steadydet.core.errors import InputError
from steadydet.data.dataset import Split
from steadydet.data.pixels.decode import UnreadableImageError, read_header
from steadydet.report.events import Events

_OTHERS_TRIED = 16


class UnreadableImages:
    def __init__(self, events: Events, known: Iterable[str] = ()) -> None:
        self._events = events
        self.paths = set(known)
        self._failed: dict[int, set[int]] = {}  # The rows that failed in this process, by split.

    def is_new(self, path: str) -> bool:
        """Add `path` to the unreadable images, and return whether it was not yet among them."""
        count = len(self.paths)
        self.paths.add(path)
        return len(self.paths) > count

    def note(self, split: Split, image: int, fault: str, consequence: str) -> None:
        """Report each file once. Raises InputError if most of the split is unreadable."""
        path, failed = str(split.path(image)), self._failed.setdefault(id(split), set())
        if image in failed:
            return
        failed.add(image)
        if 2 * len(failed) > len(split) or _mostly_gone(split):
            raise InputError(
                f"Most images of {split.source} cannot be read, such as {path} ({fault}). "
                "Check that their drive is still there and the files are whole, "
                "then repeat the command."
            )
        if self.is_new(path):
            self._events.emit(
                "unreadable_image",
                path=path,
                message=f"Cannot decode {path} ({fault}); {consequence}. "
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
