"""A thread that follows the whole process tree's memory."""

import threading
import time

import psutil

from steadydet.memory.usage import children, process_bytes

_SAMPLE_SECONDS, _RELAXED_SECONDS = 0.01, 0.05
_FIND_CHILDREN_SECONDS = 0.5  # Listing processes costs far more than measuring one.


class MemoryWatch:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._children_bytes = 0
        self.peak = self._recent_peak = 0
        self.relaxed = False  # When set, samples are rarer and may miss the top of a short peak.
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="steadydet-watch", daemon=True)
        self._thread.start()

    def sample(self) -> int:
        held = process_bytes(self._process) + self._children_bytes
        self._recent_peak = max(self._recent_peak, held)
        self.peak = max(self.peak, held)
        return held

    def take_recent_peak(self) -> int:
        """The peak since the last call."""
        self.sample()
        peak, self._recent_peak = self._recent_peak, 0
        return peak

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        descendants: list[psutil.Process] = []
        next_search = 0.0
        while not self._stop.wait(_RELAXED_SECONDS if self.relaxed else _SAMPLE_SECONDS):
            if time.monotonic() >= next_search:
                descendants, next_search = children(), time.monotonic() + _FIND_CHILDREN_SECONDS
            self._children_bytes = sum(map(process_bytes, descendants))
            self.sample()
