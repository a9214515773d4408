"""Start helper processes, which load samples, feed trackers and draw the report."""

import os
import subprocess
import sys
from typing import Any

from steadydet.core.sizes import MIB

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# A notebook's matplotlib backend would stop the drawing where that backend is not installed.
_ENVIRONMENT = _ONE_THREAD | {"PYTHONIOENCODING": "utf-8", "MPLBACKEND": "svg"}
# glibc would free each image's pages, and fetching more pages takes a tenth of a loader's time.
_KEEP_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(8 * MIB), "MALLOC_TRIM_THRESHOLD_": str(16 * MIB)}


def start_helper(function: str, *arguments: str | bool, **options: Any) -> subprocess.Popen[bytes]:
    """Call `function` in a new process, which does not get the Ctrl-C that is meant for the run.

    `function` is a dotted name, so that its libraries stay out of this process. `options` go to
    Popen. The helper gets this process's import path, so that both run the same code.
    """
    module, _, name = function.rpartition(".")
    call = f"from {module} import {name}; {name}(*{arguments!a})"
    if sys.platform == "win32":
        # The helper needs its own hidden console. In the run's console, even a new process group
        # would get Ctrl-Break, and would end when the window is closed.
        options["creationflags"] = subprocess.CREATE_NO_WINDOW
    else:
        options["start_new_session"] = True
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path[:] = sys.argv[1:]; {call}",
        *map(str, sys.path),
    ]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, env=_KEEP_PAGES | os.environ | _ENVIRONMENT, **options
    )
