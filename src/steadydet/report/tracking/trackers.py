"""Send a run's log to MLflow or to Weights & Biases, from a process that the run never waits for.

The process follows `events.jsonl` until its standard input closes, which also happens if the run
dies. Its place in the log is saved in `trackers/`, so a resume sends only what is missing.
"""

import importlib.util
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from steadydet.core.files import read_versioned_json, write_json
from steadydet.core.windows_paths import not_a_device
from steadydet.report.events import FINISHED_STATUSES, Event
from steadydet.report.history import LONGEST_LINE, parse_event
from steadydet.report.tracking.tags import scalars

GRACE_SECONDS = 30.0  # How long a tracker may keep sending after the run has ended.
_POLL_SECONDS, _EVENTS_AT_ONCE = 2.0, 200


class _Mlflow:
    _METRICS_AT_ONCE = 1000  # MLflow's limit for one request.

    def __init__(self, run: Path, known_id: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        if not importlib.util.find_spec("sqlalchemy"):  # MLflow's default store needs it.
            os.environ.setdefault("MLFLOW_TRACKING_URI", Path("mlruns").resolve().as_uri())
        mlflow = self._mlflow = importlib.import_module("mlflow")
        if not os.environ.get("MLFLOW_EXPERIMENT_ID"):
            mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "steadydet"))
        self._client = mlflow.MlflowClient()
        if known_id:
            self.id: str = mlflow.start_run(known_id).info.run_id
        else:
            self.id = mlflow.start_run(run_name=run.name).info.run_id
            mlflow.log_params(_settings(run))

    def send(self, events: list[Event]) -> None:
        metric = self._mlflow.entities.Metric
        metrics = [
            metric(name, value, round(1000 * event["time"]), event["step"])
            for event in events
            for name, value in _for_mlflow(scalars(event)).items()
        ]
        for first in range(0, len(metrics), self._METRICS_AT_ONCE):
            self._client.log_batch(self.id, metrics[first : first + self._METRICS_AT_ONCE])

    def close(self, status: str) -> None:
        failed = status in ("failed", "crashed")
        unfinished = "FAILED" if failed else "KILLED"
        self._mlflow.end_run("FINISHED" if status in FINISHED_STATUSES else unfinished)


class _Wandb:
    def __init__(self, run: Path, known_id: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_PROJECT", "steadydet")
        os.environ.setdefault("WANDB_NAME", run.name)
        os.environ.setdefault("WANDB_DIR", str(run / "trackers"))
        self.id = known_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        wandb = importlib.import_module("wandb")
        self._run = wandb.init(id=self.id, resume="allow", config=_settings(run))
        # wandb's built-in step may only rise, but a run's step goes back after a kill and for a
        # watcher's score.
        self._run.define_metric("*", step_metric="global_step")

    def send(self, events: list[Event]) -> None:
        for event in events:
            if figures := scalars(event):
                self._run.log(figures | {"global_step": event["step"]})

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status not in FINISHED_STATUSES))


def follow(name: str, folder: str) -> None:
    run, ended = Path(folder), threading.Event()
    threading.Thread(target=_wait_for_run_end, args=(_detach_stdin(), ended), daemon=True).start()
    path, status = run / "trackers" / f"{name}.json", "killed"
    state = read_versioned_json(path, 1) if path.exists() else {}
    tracker = (_Mlflow if name == "mlflow" else _Wandb)(run, state.get("id"))
    offset, is_last = state.get("offset", 0), False
    write_json(path, {"version": 1, "id": tracker.id, "offset": offset})
    while not is_last:
        is_last = ended.wait(_POLL_SECONDS)
        for events, offset in _batches(run / "events.jsonl", offset):  # noqa: B020
            tracker.send(events)
            write_json(path, {"version": 1, "id": tracker.id, "offset": offset})
            for event in events:
                if event["kind"] in ("start", "end"):
                    status = event.get("status", "killed")
    tracker.close(status)


def _detach_stdin() -> int:
    """Replace standard input with an empty one, and return a descriptor of the original pipe.

    A library's prompt would otherwise wait on the pipe. On Windows, loading a library or starting a
    program can also block forever while a thread reads standard input.
    """
    private = os.dup(sys.stdin.fileno())
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    return private


def _wait_for_run_end(pipe: int, ended: threading.Event) -> None:
    while os.read(pipe, 1):
        pass
    ended.set()
    time.sleep(2 * GRACE_SECONDS)  # The run ends this process sooner, unless it was killed.
    os._exit(1)


def _batches(log: Path, offset: int) -> Iterator[tuple[list[Event], int]]:
    """Yield the complete lines after `offset` in batches, each with the offset where it ends."""
    events: list[Event] = []
    start = offset
    with log.open("rb") as file:
        file.seek(offset)
        for line in iter(partial(file.readline, LONGEST_LINE), b""):
            if not line.endswith(b"\n") and len(line) < LONGEST_LINE:
                break
            offset += len(line)
            events += filter(None, [parse_event(line)])
            if len(events) >= _EVENTS_AT_ONCE or offset - start > 1 << 20:
                yield events, offset
                events, start = [], offset
    if offset > start:
        yield events, offset


def _settings(run: Path) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in yaml.safe_load((run / "config.yaml").read_bytes()).items():
        members = value if isinstance(value, dict) else {"": value}
        flat |= {f"{key}.{name}".rstrip("."): setting for name, setting in members.items()}
    return {key: value for key, value in flat.items() if value is not None}


def _for_mlflow(figures: dict[str, float]) -> dict[str, float]:
    """Rename the tags, because MLflow allows few characters and turns each name into a path."""
    renamed: dict[str, float] = {}
    taken: set[str] = set()
    # File names ignore case on Windows and macOS.
    as_file = str.casefold if sys.platform in ("win32", "darwin") else str
    for tag, value in figures.items():
        family, by_class, rest = tag.partition("ByCategory/")
        if by_class:  # The text after the next slash is a class name.
            measure, _, label = rest.partition("/")
            label = re.sub(r"[^\w -]", "_", label).strip() or "_"
            tag = f"{family}{by_class}{measure}/{not_a_device(label)}"
        name = re.sub(r"[()]", "", tag.replace("@", "_at_"))
        while as_file(name) in taken:
            name += "_"
        taken.add(as_file(name))
        renamed[name] = value
    return renamed
