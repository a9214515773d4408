"""Track the scores from a run and from its watcher: the best checkpoint, and the patience left."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from steadydet.config.schema import Config
from steadydet.core.errors import InputError
from steadydet.report.events import Events
from steadydet.run_folder.folder import Best, Record, RunFolder
from steadydet.run_folder.watch_link import Listener, WatchFolder

_LISTEN_SECONDS = 0.25


def full_metric(metric: str | None, iou_types: Collection[str], protocol: str) -> tuple[str, str]:
    """Split --metric into IoU type and figure. The default is mask AP, or box AP without masks."""
    kind, _, figure = (metric or "AP").rpartition(".")
    kind = kind or ("segm" if "segm" in iou_types else "bbox")
    if kind not in iou_types:
        raise InputError(
            f"--metric {metric}: only {' and '.join(iou_types)} is scored here, since the model "
            "or the labels have nothing else. Choose one of its figures."
        )
    if protocol != "coco" and figure not in ("AP", "AP50"):
        raise InputError(f"--metric {metric}: Pascal VOC has one figure. Use --metric {kind}.AP.")
    return kind, figure


class Standings:
    def __init__(self, record: Record, config: Config, folder: RunFolder, events: Events) -> None:
        self._record, self._config, self._events = record, config, events
        self._files = WatchFolder(folder.path)
        self._listener, self._next_listen = Listener(self._files.watcher, self._files.lock), 0.0
        # Maps the seconds that a watcher's score took to the fewest steps between two scores that
        # count toward patience.
        self.spacing: Callable[[float], int] = lambda seconds: 1
        self.watched = False
        self.claimed: int | None = None  # The step that the watcher is scoring.

    @property
    def out_of_patience(self) -> bool:
        patience = self._config.patience
        return patience is not None and self._record.evaluations_since_best >= patience

    def note(
        self,
        step: int,
        result: Mapping[str, Any],
        seconds: float,
        by: str,
        *,
        counts: bool,
        **facts: int,
    ) -> None:
        """Record a score. A score with no gain uses up patience only if it `counts`."""
        record = self._record
        kind, figure = full_metric(self._config.metric, result["metrics"], result["protocol"])
        score = result["metrics"][kind][figure]
        if score < 0 and not record.evaluations:
            self._events.note(
                f"{kind}.{figure} is undefined: the validation images have no such objects. So "
                "the newest checkpoint counts as the best. --metric chooses another figure."
            )
        improved = record.best is None or score > record.best.score
        tied = record.best is not None and score == record.best.score and step > record.best.step
        if is_best := step in record.kept and (improved or tied):
            record.best = Best(step=step, score=score, result=dict(result))
        record.evaluations += 1
        if improved or (counts and step > record.counted_step):
            record.evaluations_since_best = 0 if improved else record.evaluations_since_best + 1
            record.counted_step = max(record.counted_step, step)
        record.scored = [*(s for s in record.scored if s in record.kept), step]
        self._events.emit(
            "evaluation", step=step, best=is_best, seconds=seconds, by=by, **result, **facts
        )

    def hear_watcher(self, *, now: bool = False) -> None:
        if time.monotonic() < self._next_listen and not now:
            return
        self._next_listen, record = time.monotonic() + _LISTEN_SECONDS, self._record
        # Read the claim before the scores, because the watcher posts a score and then drops its
        # claim. In the other order, both could be missed.
        watcher_state = self._listener.listen() or {}
        record.yardstick = record.yardstick or watcher_state.get("yardstick")
        watched = bool(watcher_state) and watcher_state.get("yardstick") == record.yardstick
        if watched != self.watched:
            self._events.note(
                "A watcher has joined, and scores this run's checkpoints."
                if watched
                else "The watcher is gone."
            )
        self.watched, self.claimed = watched, watcher_state.get("scoring") if watched else None
        for verdict in self._files.verdicts():
            is_new = verdict.step in record.kept and verdict.step not in record.scored
            if is_new and verdict.yardstick == record.yardstick:
                counts = verdict.step - record.counted_step >= self.spacing(verdict.seconds)
                self.note(verdict.step, verdict.result, verdict.seconds, "watcher", counts=counts)

    def latest_claim(self) -> int | None:
        self.hear_watcher(now=True)
        return self.claimed

    def forget_verdicts(self) -> None:
        """Delete the watcher's used score files. Save the record first, or a kill loses them."""
        for verdict in self._files.verdicts():
            if verdict.step in self._record.scored or verdict.step not in self._record.kept:
                self._files.discard(verdict.step)
