"""Settings of the whole process. A library call must leave them as its caller had them."""

import gc
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_DEDICATED = threading.Event()


def dedicate_process() -> None:
    """Declare that this process runs only steadydet, so settings that cannot be undone are safe."""
    _DEDICATED.set()


def is_dedicated() -> bool:
    return _DEDICATED.is_set()


def set_for_good(variable: str, value: str) -> None:
    """Set an environment variable that a library reads only once. The user's own value wins."""
    if is_dedicated():
        os.environ.setdefault(variable, value)


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """For imports. A dedicated process pauses its garbage collector, then freezes all objects."""
    if not is_dedicated():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class Borrowed:
    """A setting that blocks may change. The first to enter reads it; the last to leave restores it.

    Blocks overlap in any order when threads or generators use them, so nesting would not do.
    """

    def __init__(self, read: Callable[[], Any], restore: Callable[[Any], object]) -> None:
        self._read, self._restore = read, restore
        self._lock, self._users, self._found = threading.RLock(), 0, None

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._found = self._read()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore(self._found)


@contextmanager
def ignoring_warnings(modules: str) -> Iterator[None]:
    """Ignore warnings from the modules that this pattern matches.

    `warnings.catch_warnings` restores the whole list of filters, so two threads that use it can
    leave each other's filter in place for good. This removes only what it added.
    """
    filters: Any = warnings.filters
    filters.insert(0, added := ("ignore", None, Warning, re.compile(modules), 0))
    try:
        yield
    finally:
        with suppress(ValueError):  # The caller has reset the filters meanwhile.
            filters.remove(added)
