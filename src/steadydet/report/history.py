"""What a run's log tells, read as a stream in memory that does not depend on its length."""

import json
import math
from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from steadydet.core.errors import InputError
from steadydet.core.sizes import MIB
from steadydet.report.events import EVENTS_VERSION
from steadydet.report.series import Series

Event = dict[str, Any]
LONGEST_LINE = 32 * MIB
_MOST_EVALUATIONS, _MOST_MESSAGES, _LONGEST_MESSAGE = 400, 60, 2000
_FIGURES = ("loss", "lr", "ram_bytes", "vram_bytes", "ram_budget_bytes", "vram_budget_bytes")
_Step = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
_Scores = dict[Literal["bbox", "segm"], dict[str, float]]
_NEEDED: dict[str, dict[str, Any]] = {
    "start": {"step": _Step, "steps": _Step},
    "step": {"step": _Step, "losses": dict[str, float]}
    | dict.fromkeys(("seconds", "data_wait_seconds", *_FIGURES), float),
    "evaluation": {"step": _Step, "seconds": float, "metrics": _Scores, "per_class": list},
    "checkpoint": {"step": _Step},
    "end": {"step": _Step, "status": str},
    "": {},
}
_SHAPES = {
    kind: msgspec.defstruct("Shape", [("kind", str), ("time", float), *fields.items()])
    for kind, fields in _NEEDED.items()
}


def parse_event(line: bytes) -> Event | None:
    """None for a line that is damaged. Raises InputError for one of a later release."""
    try:
        try:
            event = msgspec.json.decode(line)
        except ValueError:  # Only the slow parser takes NaN and lone surrogates.
            event = json.loads(line)
        if event["version"] > EVENTS_VERSION:
            raise InputError(
                f"events.jsonl has format version {event['version']}, and this steadydet reads "
                f"up to {EVENTS_VERSION}. Upgrade steadydet."
            )
        msgspec.convert(event, _SHAPES.get(event["kind"], _SHAPES[""]))
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return event


class Sitting:
    """From one start of the command to its end. Memory can grow only within one."""

    def __init__(self) -> None:
        self.memory, self.steps, self.seconds = Series(), 0, 0.0


class History:
    def __init__(self, log: Path) -> None:
        self.series, self.losses = Series(), Series()
        self.plan: Event = {}
        self.last_step: Event = {}
        self.cut_loading = False  # For lack of RAM, at any time.
        self.ending: Event | None = None  # None while it runs, and after a kill.
        self.best: Event | None = None
        self.newest: Event | None = None  # Evaluations, both.
        self.scores: dict[int, dict[str, Any]] = {}  # Of evenly thinned evaluations, by step.
        self.messages: deque[tuple[int, str]] = deque(maxlen=_MOST_MESSAGES)
        self.counts: Counter[str] = Counter()  # Of each kind of event, and of "damaged" lines.
        self.seconds = dict.fromkeys(("total", "train", "data_wait", "eval", "checkpoint"), 0.0)
        self.peaks = {"ram": 0, "vram": 0}  # Since the budget was last changed.
        self.budgets = {"ram": 0, "vram": 0}
        self.budget_changed = False
        self.step = self.steps = self.saved_step = 0
        self.time = 0.0
        self.longest = self._sitting = Sitting()
        self._every, self._last_save, self._is_open = 1, 0.0, False
        # After a kill a run goes back to its last checkpoint, and the later steps count.
        starts = [e["step"] for e in self._events(log, b'"start"') if e["kind"] == "start"]
        self._ceilings = [math.inf, *accumulate(reversed(starts[1:]), min)]
        self._ceiling = math.inf
        for event in self._events(log, b""):
            self._note(event)
        for event in filter(None, (self.best, self.newest)):
            self.scores[event["step"]] = event["metrics"]

    def _events(self, log: Path, holding: bytes) -> Iterator[Event]:
        with log.open("rb") as file:
            for line in iter(partial(file.readline, LONGEST_LINE), b""):
                if holding not in line:
                    continue
                if (event := parse_event(line)) is None:
                    # A last half line is being written, or was cut by a kill.
                    self.counts["damaged"] += not holding and line.endswith(b"\n")
                else:
                    yield event

    def _note(self, event: Event) -> None:
        kind, gap = event["kind"], max(event["time"] - self.time, 0)
        self.counts[kind] += 1
        if kind == "plan":
            self.plan, self._is_open = event, False
        elif kind == "start":
            self._ceiling = self._ceilings.pop() if self._ceilings else math.inf
            self.step = self.saved_step = event["step"]
            self.steps, self.ending, self._is_open, gap = event["steps"], None, True, 0
            self._sitting = Sitting()
        elif kind == "step":
            self._note_step(event)
        elif kind == "evaluation":
            self._note_evaluation(event)
        elif kind == "checkpoint":
            self.saved_step = event["step"]
            self.seconds["checkpoint"] += gap
        elif kind == "memory":
            for own, planned in (("workers", "workers"), ("prefetch", "prefetch_bytes")):
                self.cut_loading |= event.get(own, math.inf) < self.plan.get(planned, 0)
        elif kind == "end":
            self.step, self.ending = event["step"], event
        if "ram_bytes" in event and kind != "plan":
            self.peaks["ram"] = max(self.peaks["ram"], event["ram_bytes"])
        if "message" in event:
            self.messages.append((self.step, str(event["message"])[:_LONGEST_MESSAGE]))
            self.counts["message"] += 1
        # Notes that precede a start belong to it, and the time before them to no sitting.
        if self._is_open and kind != "note":
            self.seconds["total"] += gap
        if kind != "note":
            self.time, self._last_save = event["time"], gap if kind == "checkpoint" else 0.0

    def _note_step(self, event: Event) -> None:
        step, seconds, waited = event["step"], event["seconds"], event["data_wait_seconds"]
        self.seconds["train"] += seconds - waited
        self.seconds["data_wait"] += waited
        self.step, self.last_step = step, event
        for kind in ("ram", "vram"):
            if (budget := event[f"{kind}_budget_bytes"]) != self.budgets[kind]:
                self.budget_changed |= bool(self.budgets[kind])
                self.budgets[kind], self.peaks[kind] = budget, 0
        self.peaks["vram"] = max(self.peaks["vram"], event["vram_bytes"])
        sitting = self._sitting
        sitting.memory.add(step, {"ram": event["ram_bytes"], "vram": event["vram_bytes"]})
        sitting.steps, sitting.seconds = sitting.steps + 1, sitting.seconds + seconds
        if sitting.steps >= self.longest.steps:
            self.longest = sitting
        if step <= self._ceiling:
            figures = {name: event[name] for name in _FIGURES}
            self.series.add(step, figures | {"seconds": seconds, "waited": waited})
            self.losses.add(step, event["losses"])

    def _note_evaluation(self, event: Event) -> None:
        if event.get("by") != "watcher":  # Its time includes the checkpoint before it.
            self.seconds["eval"] += max(event["seconds"] - self._last_save, 0)
            self.counts["own_evaluation"] += 1
        if event["step"] > self._ceiling:
            return
        self.newest, self.best = event, event if event.get("best") else self.best
        if "ram_bytes" in event:
            self.series.add(event["step"], {"eval_ram_bytes": event["ram_bytes"]})
        if self.counts["evaluation"] % self._every == 0:
            self.scores[event["step"]] = event["metrics"]
        if len(self.scores) > _MOST_EVALUATIONS:
            self.scores, self._every = dict(list(self.scores.items())[::2]), 2 * self._every
