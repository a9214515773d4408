"""Work that a run can do without, in a process that takes its faults and its memory with it."""

import os
import subprocess
import tempfile
from contextlib import suppress

import psutil

from steadydet.core.processes import start_helper
from steadydet.memory.usage import process_bytes

_LAST_WORDS_BYTES = 2000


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
        """Kills it if need be. Returns the cause if it did not succeed."""
        had_ended = self.has_ended
        for member in self._family():
            with suppress(psutil.Error):
                member.kill()
        self.close_input()
        status = self._process.wait()
        with self._output as output:
            output.seek(max(output.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES, 0))
            words = output.read().decode(errors="replace").strip().splitlines()
        if not had_ended:
            return "it took too long"
        return None if status == 0 else words[-1] if words else f"exit status {status}"

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if not self.has_ended:
                own = psutil.Process(self._process.pid)
                return [own, *own.children(recursive=True)]
        return []
