"""How a run and its watcher talk: small files in the run's `watch` folder. Imports no torch.

The two may be on different machines, so neither reads the other's clock. Each rewrites one file
every few seconds, and counts as gone when that file stops changing.
"""

from __future__ import annotations

import json
import math
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from steadydet.core.files import is_held, whole_path, write_json

_BEAT_SECONDS = 2.0
SILENT_SECONDS = 20.0


class Verdict(BaseModel):
    """A watcher's score of one checkpoint."""

    version: int = 1
    step: int
    yardstick: str
    seconds: float
    result: dict[str, Any]


class WatchFolder:
    def __init__(self, run: Path) -> None:
        self.path = run / "watch"
        self.lock = self.path / ".lock"  # The watcher holds this lock.
        self.trainer, self.watcher = self.path / "trainer.json", self.path / "watcher.json"

    def post(self, verdict: Verdict) -> None:
        write_json(self.path / f"step-{verdict.step:08}.json", verdict.model_dump())

    def verdicts(self) -> list[Verdict]:
        verdicts = []
        for file in sorted(self.path.glob("step-*.json")):
            with suppress(OSError, ValidationError):
                verdicts.append(Verdict.model_validate_json(file.read_bytes()))
        return verdicts

    def discard(self, step: int) -> None:
        with suppress(OSError):
            (self.path / f"step-{step:08}.json").unlink()


class Beat:
    """Rewrites a file from a thread, as a sign of life. Writes start once its folder exists."""

    def __init__(self, path: Path, **fields: Any) -> None:
        self._path, self._fields = path, fields
        self._stop, self._lock = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="steadydet-beat", daemon=True)

    def __enter__(self) -> Beat:
        self.tell()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        with suppress(OSError):
            self._path.unlink()

    def tell(self, **fields: Any) -> None:
        with self._lock, suppress(OSError):  # The next beat makes up for one that fails.
            self._fields |= fields
            content = {"version": 1, "beat": uuid.uuid4().hex} | self._fields
            with whole_path(self._path, f"{self._path.stem}.partial", durable=False) as partial:
                partial.write_text(json.dumps(content))

    def _run(self) -> None:
        while not self._stop.wait(_BEAT_SECONDS):
            self.tell()


class Listener:
    def __init__(self, path: Path, lock: Path | None = None) -> None:
        """A killed process leaves its file behind, so the first reading needs `lock` held."""
        self._path, self._lock = path, lock
        self._heard: dict[str, Any] | None = None
        self._changed = time.monotonic()

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self._changed > SILENT_SECONDS

    def listen(self) -> dict[str, Any] | None:
        """The other side's latest fields, or None if that side is gone."""
        try:
            heard = dict(json.loads(self._path.read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError):  # The file is being replaced.
            heard = self._heard or {}
        if heard != self._heard:
            is_stale = self._heard is None and self._lock and not is_held(self._lock)
            self._heard, self._changed = heard, -math.inf if is_stale else time.monotonic()
        return None if self.is_silent else heard
