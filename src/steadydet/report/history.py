"""Summarise a run's `events.jsonl`, in memory that does not grow with the log's length."""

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
from steadydet.core.urls import without_secrets
from steadydet.report.events import EVENTS_VERSION, Event
from steadydet.report.series import Series

LONGEST_LINE = 32 * MIB
_MOST_EVALUATIONS, _MOST_MESSAGES, _LONGEST_MESSAGE = 400, 60, 2000
_FIGURES = ("loss", "lr", "ram_bytes", "vram_bytes", "ram_budget_bytes", "vram_budget_bytes")
_Step = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
_Scores = dict[Literal["bbox", "segm"], dict[str, float]]
_REQUIRED_FIELDS: dict[str, dict[str, Any]] = {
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
    for kind, fields in _REQUIRED_FIELDS.items()
}


def parse_event(line: bytes) -> Event | None:
    """Returns None for a damaged line. Raises InputError for a line from a later release."""
    try:
        try:
            event = msgspec.json.decode(line)
        except ValueError:  # Only the slower json module accepts NaN and lone surrogates.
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


class Stretch:
    """The steps between one start of the command and its end. A leak shows only within these."""

    def __init__(self) -> None:
        self.memory, self.steps, self.seconds = Series(), 0, 0.0


class History:
    def __init__(self, log: Path) -> None:
        self.series, self.losses = Series(), Series()
        self.plan: Event = {}
        self.last_step: Event = {}
        # Whether lack of RAM ever reduced the workers or the prefetch.
        self.loading_was_cut = False
        self.ending: Event | None = None  # None while the run goes on, and after a kill.
        self.best: Event | None = None  # The best evaluation.
        self.newest: Event | None = None  # The newest evaluation.
        self.scores: dict[int, dict[str, Any]] = {}  # Metrics by step, evenly thinned out.
        self.messages: deque[tuple[int, str]] = deque(maxlen=_MOST_MESSAGES)
        self.counts: Counter[str] = Counter()  # Events by kind, and "damaged" lines.
        self.seconds = dict.fromkeys(("total", "train", "data_wait", "eval", "checkpoint"), 0.0)
        self.peaks = {"ram": 0, "vram": 0}  # The peaks since the budget last changed.
        self.budgets = {"ram": 0, "vram": 0}
        self.budget_changed = False
        self.step = self.steps = self.saved_step = 0
        self.time = 0.0
        self.longest = self._stretch = Stretch()
        self._score_stride, self._save_seconds, self._clock_runs = 1, 0.0, False
        # After a kill, a run goes back to its last checkpoint and redoes the steps that follow.
        # Only the last attempt at each step is charted, so the restarts are read first.
        starts = [e["step"] for e in self._events(log, b'"start"') if e["kind"] == "start"]
        self._rollbacks = [math.inf, *accumulate(reversed(starts[1:]), min)]
        self._last_valid_step = math.inf
        for event in self._events(log, b""):
            self._add(event)
        for event in filter(None, (self.best, self.newest)):
            self.scores[event["step"]] = event["metrics"]

    def _events(self, log: Path, containing: bytes) -> Iterator[Event]:
        with log.open("rb") as file:
            for line in iter(partial(file.readline, LONGEST_LINE), b""):
                if containing not in line:
                    continue
                if (event := parse_event(line)) is None:
                    # A half line at the end is still being written, or was cut by a kill.
                    self.counts["damaged"] += not containing and line.endswith(b"\n")
                else:
                    yield event

    def _add(self, event: Event) -> None:
        kind, gap = event["kind"], max(event["time"] - self.time, 0)
        self.counts[kind] += 1
        if kind == "plan":
            self.plan, self._clock_runs = event, False
        elif kind == "start":
            self._last_valid_step = self._rollbacks.pop() if self._rollbacks else math.inf
            self.step = self.saved_step = event["step"]
            self.steps, self.ending, self._clock_runs, gap = event["steps"], None, True, 0
            self._stretch = Stretch()
        elif kind == "step":
            self._add_step(event)
        elif kind == "evaluation":
            self._add_evaluation(event)
        elif kind == "checkpoint":
            self.saved_step = event["step"]
            self.seconds["checkpoint"] += gap
        elif kind == "memory":
            for setting, planned in (("workers", "workers"), ("prefetch", "prefetch_bytes")):
                self.loading_was_cut |= event.get(setting, math.inf) < self.plan.get(planned, 0)
        elif kind == "end":
            self.step, self.ending = event["step"], event
        if "ram_bytes" in event and kind != "plan":
            self.peaks["ram"] = max(self.peaks["ram"], event["ram_bytes"])
        if "message" in event:
            self.messages.append(
                (self.step, without_secrets(str(event["message"]))[:_LONGEST_MESSAGE])
            )
            self.counts["message"] += 1
        # Notes can come before a start, so the time that leads up to a note is not counted.
        if self._clock_runs and kind != "note":
            self.seconds["total"] += gap
        if kind != "note":
            self.time, self._save_seconds = event["time"], gap if kind == "checkpoint" else 0.0

    def _add_step(self, event: Event) -> None:
        step, seconds, waited = event["step"], event["seconds"], event["data_wait_seconds"]
        self.seconds["train"] += seconds - waited
        self.seconds["data_wait"] += waited
        self.step, self.last_step, self.steps = step, event, event.get("steps", self.steps)
        for kind in ("ram", "vram"):
            if (budget := event[f"{kind}_budget_bytes"]) != self.budgets[kind]:
                self.budget_changed |= bool(self.budgets[kind])
                self.budgets[kind], self.peaks[kind] = budget, 0
        self.peaks["vram"] = max(self.peaks["vram"], event["vram_bytes"])
        stretch = self._stretch
        stretch.memory.add(step, {"ram": event["ram_bytes"], "vram": event["vram_bytes"]})
        stretch.steps, stretch.seconds = stretch.steps + 1, stretch.seconds + seconds
        if stretch.steps >= self.longest.steps:
            self.longest = stretch
        if step <= self._last_valid_step:
            figures = {name: event[name] for name in _FIGURES}
            self.series.add(step, figures | {"seconds": seconds, "waited": waited})
            self.losses.add(step, event["losses"])

    def _add_evaluation(self, event: Event) -> None:
        if event.get("by") != "watcher":
            # The evaluation's time includes the checkpoint that was saved just before it.
            self.seconds["eval"] += max(event["seconds"] - self._save_seconds, 0)
            self.counts["evaluation_by_run"] += 1
        if event["step"] > self._last_valid_step:
            return
        self.newest, self.best = event, event if event.get("best") else self.best
        if "ram_bytes" in event:
            self.series.add(event["step"], {"eval_ram_bytes": event["ram_bytes"]})
        if self.counts["evaluation"] % self._score_stride == 0:
            self.scores[event["step"]] = event["metrics"]
        if len(self.scores) > _MOST_EVALUATIONS:
            self.scores = dict(list(self.scores.items())[::2])
            self._score_stride *= 2
