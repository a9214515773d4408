"""Run optional work in a helper process, so that its crashes and its memory stay out of the run."""

import os
import subprocess
import tempfile
from contextlib import suppress

import psutil

from steadydet.core.processes import start_helper
from steadydet.memory.usage import process_bytes

_OUTPUT_TAIL_BYTES = 2000


class SideProcess:
    def __init__(self, function: str, *arguments: str | bool) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`end` closes it)
        self._process = start_helper(function, *arguments, stdout=self._output, stderr=self._output)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def held_bytes(self) -> int:
        return sum(map(process_bytes, self._family()))

    def close_input(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def wait(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self.has_ended

    def end(self) -> str | None:
        """Kill the process if it still runs. Returns the cause of its failure, or None."""
        had_ended = self.has_ended
        for member in self._family():
            with suppress(psutil.Error):
                member.kill()
        self.close_input()
        status = self._process.wait()
        with self._output as output:
            output.seek(max(output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES, 0))
            last_lines = output.read().decode(errors="replace").strip().splitlines()
        if not had_ended:
            return "it took too long"
        return None if status == 0 else last_lines[-1] if last_lines else f"exit status {status}"

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if not self.has_ended:
                process = psutil.Process(self._process.pid)
                return [process, *process.children(recursive=True)]
        return []
