"""Get time to save when a Windows console is closed."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CLOSE_EVENT = 2  # CTRL_CLOSE_EVENT


@contextmanager
def on_console_close(react: Callable[[], None]) -> Iterator[None]:
    """Call `react` when the console is closed, and keep the process alive for the 5 s allowed.

    Windows calls a handler on a new thread, and ends the process as soon as the handler returns.
    Python's handler returns at once, so this one blocks instead.
    """
    if sys.platform == "win32":
        closing = threading.Event()

        def handle(event: int) -> bool:
            if event == _CLOSE_EVENT:
                closing.set()
                react()
                threading.Event().wait()
            return False  # Ctrl-C and Ctrl-Break go on to Python's handler.

        handler = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint32)(handle)
        ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, True)
        try:
            yield
        finally:
            if not closing.is_set():  # Removing a handler waits for its call to return.
                ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, False)
    else:
        yield
