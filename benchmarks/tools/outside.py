"""Run a command and measure its process tree from outside (Linux).

"Held" memory is what the kernel cannot drop: proportional anonymous plus shared memory.
"""

import contextlib
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

MIB = 1 << 20
_SAMPLE_SECONDS = 0.02


@dataclass
class Measured:
    status: int = 0
    killed: bool = False
    seconds: float = 0.0
    output: str = ""
    errors: str = ""
    trace: list = field(default_factory=list)  # (time, held MiB, open files)

    @property
    def peak(self):
        return max(held for _, held, _ in self.trace)

    @property
    def result(self):
        if self.status:
            sys.exit(f"The command ended with status {self.status}:\n{self.errors[-2000:]}")
        return json.loads(self.output)

    def held_during(self, spans):
        """The samples taken during these events. Each has its end `time` and its `seconds`."""
        return [
            held
            for at, held, _ in self.trace
            if any(0 <= span["time"] - at <= span["seconds"] for span in spans)
        ]


def module_command(module):
    return [sys.executable, "-m", module]


def steadydet(*arguments, script=None):
    """The command line for steadydet. `script` is Python source that starts it in a special way."""
    program = [sys.executable, "-c", script] if script else module_command("steadydet")
    return [*program, *map(str, arguments), "--json"]


def measure(command, kill_above=None, longest=None):
    """`kill_above` is in MiB, and acts as a container's limit would. `longest` is in seconds."""
    measured, start, held = Measured(), time.monotonic(), 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = psutil.Popen(
            list(map(str, command)), stdout=output, stderr=errors, stdin=subprocess.DEVNULL
        )
        while process.poll() is None:
            before = time.monotonic()
            with contextlib.suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                held = sum(map(held_bytes, tree)) / MIB
                measured.trace.append((time.time(), held, sum(p.num_fds() for p in tree)))
                if (kill_above and held > kill_above) or (longest and before - start > longest):
                    measured.killed = True
                    for member in tree:
                        member.kill()
            # Reading page tables is slow, so pause long enough to use under a tenth of one core.
            pause = max(_SAMPLE_SECONDS, 9 * (time.monotonic() - before))
            _wait(pause, kill_above - held if kill_above else math.inf)
        measured.status, measured.seconds = process.returncode, time.monotonic() - start
        output.seek(0)
        errors.seek(0)
        measured.output, measured.errors = output.read(), errors.read()
    return measured


def events(run, kind):
    lines = (run / "events.jsonl").read_text().split("\n")[:-1]
    return [event for event in map(json.loads, lines) if event["kind"] == kind]


def steady_seconds(seconds):
    """The mean time of a step. The first step includes warming up, so it is left out."""
    return statistics.mean(seconds[1:] or seconds)


def _wait(seconds, room):
    """Wake early if the machine loses `room` MiB, so that no process runs far past its limit."""
    end, free = time.monotonic() + seconds, psutil.virtual_memory().available
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 5 * _SAMPLE_SECONDS))
        if free - psutil.virtual_memory().available > room * MIB:
            return


def held_bytes(process):
    try:
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    except OSError:
        return 0
    counted = [line for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:"))]
    return sum(int(line.split()[1]) for line in counted) * 1024
