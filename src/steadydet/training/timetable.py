"""Decide what the training loop does next, holding evaluation to its share of the run's time."""

import math
import time
from enum import Enum, auto

from steadydet.core.reporter import Reporter
from steadydet.inference.evaluation import Evaluator
from steadydet.run_folder.folder import Record
from steadydet.run_folder.standings import Standings
from steadydet.training.assignment import Assignment

_CLOSING_SECONDS = 3  # For the last checkpoint and the report.
# Shares of --time: the least error worth a refit, and the least pause between two.
_REFIT_ERROR, _REFIT_PAUSE = 0.03, 0.08
_LAST_REFIT = 0.75  # The share of the steps after which the schedule's ending is left alone.
_STEPS_BEFORE_REFIT = 4


class Task(Enum):
    STEP = auto()
    REHEARSE = auto()  # Time a few images, before the first evaluation.
    EVALUATE = auto()
    OFFER = auto()  # Save a checkpoint for the watcher.
    WAIT = auto()  # Wait for the watcher's last score.
    REFIT = auto()  # Change the run's length, so that it fills --time.
    STOP = auto()  # End early, because the user's `on_event` asks for it.
    FINISH = auto()


def steps_within(seconds: float, step_seconds: float, eval_seconds: float, interval: int) -> int:
    """How many steps fit, with an evaluation after each `interval` of them and after the last."""
    step_seconds = max(step_seconds, 1e-3)
    rounds, rest = divmod(
        max(seconds - _CLOSING_SECONDS, 0), interval * step_seconds + eval_seconds
    )
    return int(rounds * interval + max(rest - eval_seconds, 0) // step_seconds)


class Timetable:
    def __init__(
        self,
        assignment: Assignment,
        record: Record,
        standings: Standings,
        evaluator: Evaluator | None,
        reporter: Reporter,
        *,
        step_seconds: float,
        eval_seconds: float,
        started: float,
    ) -> None:
        """`step_seconds` and `eval_seconds` are the plan's forecasts, used until measured."""
        self._assignment, self._config, self._record = assignment, assignment.config, record
        self._standings, self._evaluator, self._reporter = standings, evaluator, reporter
        self.steps, self._started = assignment.steps, started
        self._first_step, self._refitted_at = record.step, -math.inf
        self.step_seconds = step_seconds
        self.eval_seconds = record.eval_seconds or eval_seconds
        self.save_seconds = 0.0
        self._is_fixed = bool(self._config.eval_every) or self._config.eval_pause is not None
        standings.spacing = self._patience_spacing
        self._warned, self._paused_at = False, time.monotonic()

    def next_task(self) -> Task:
        record, standings = self._record, self._standings
        standings.hear_watcher()
        if self._refit():
            return Task.REFIT
        if record.step >= self.steps or standings.out_of_patience:
            return self._closing_task()
        if record.step == record.evaluated_step or record.non_finite_streak:
            return Task.STEP
        if standings.watched:
            return Task.OFFER if self._offer_is_due() else Task.STEP
        if not self._evaluator:
            return Task.STEP
        if self._is_fixed or record.eval_seconds or not self._evaluator.can_rehearse:
            return Task.EVALUATE if self._evaluation_is_due() else Task.STEP
        # The planned interval assumes the worst cost, so measure the real cost a third of the way.
        is_due = 3 * (record.step - record.evaluated_step) >= self.interval()
        return Task.REHEARSE if is_due else Task.STEP

    def interval(self) -> int:
        saved = None if self._is_fixed else self._record.eval_interval
        return saved or self._interval_for(self.eval_seconds)

    def start_pause(self) -> None:
        self._paused_at = time.monotonic()

    def seconds_left(self) -> int:
        left = self.steps - self._record.step
        evaluations = 1 + (0 if self._standings.watched else left // self.interval())
        return round(left * self.step_seconds + evaluations * self.eval_seconds)

    def note_cost(self, seconds: float) -> None:
        """Record the seconds that a whole evaluation took, including its checkpoint."""
        record = self._record
        self.eval_seconds = record.eval_seconds = seconds
        record.eval_interval = self._interval_for(seconds)
        too_often = self._is_fixed and self.interval() * self.step_seconds < seconds
        if too_often and record.step < self.steps and not self._warned:
            self._warned = True
            self._reporter.note(
                "Evaluation takes over half of the clock at this fixed interval. Use "
                "--eval-share 0.1 instead, to hold it to a tenth."
            )

    def _refit(self) -> bool:
        """The plan timed a worst case, so correct its number of steps by the measured pace."""
        record, budget, now = self._record, self._config.time, time.perf_counter()
        done, planned = record.step - record.timed_from, self.steps - record.timed_from
        if not budget or record.step == self._first_step or self._standings.out_of_patience:
            return False
        if done >= planned:  # The plan was too short to be corrected on the way.
            is_due = _LAST_REFIT * planned < _STEPS_BEFORE_REFIT
        else:
            is_timed = record.step >= self._first_step + _STEPS_BEFORE_REFIT
            is_rested = now - self._refitted_at >= _REFIT_PAUSE * budget
            is_last_chance = done + 1 > _LAST_REFIT * planned
            is_due = is_timed and done <= _LAST_REFIT * planned and (is_rested or is_last_chance)
        if not is_due:
            return False
        since = min(record.step - record.evaluated_step, self.interval())
        seconds = budget - (now - self._started) + since * self.step_seconds
        more = steps_within(seconds, self.step_seconds, self.eval_seconds, self.interval()) - since
        fewest = min(record.timed_from + math.ceil(done / _LAST_REFIT), self.steps)
        steps = max(record.step + more, fewest)
        if abs(steps - self.steps) * self.step_seconds < _REFIT_ERROR * budget:
            return False
        self._reporter.note(f"At the measured pace, {steps:,} steps fill --time.")
        self.steps, self._refitted_at = steps, now
        return True

    def _patience_spacing(self, watchers_seconds: float) -> int:
        """A watcher scores more often than the run would, which must not shorten its patience."""
        cost = self.eval_seconds if self._evaluator else watchers_seconds
        return 1 if self._is_fixed else self._interval_for(cost)

    def _closing_task(self) -> Task:
        record, standings = self._record, self._standings
        if record.step not in record.scored:
            if self._evaluator:
                return Task.EVALUATE
            if standings.watched:
                return Task.WAIT if record.step in record.kept else Task.OFFER
        awaited = standings.claimed in record.kept and standings.claimed not in record.scored
        return Task.WAIT if awaited else Task.FINISH

    def _evaluation_is_due(self) -> bool:
        record, share = self._record, self._config.eval_share
        if self._is_fixed:
            return self._fixed_time_has_come()
        # Steps can speed up and evaluations slow down, so the total share is checked too.
        allowed = (record.seconds["train"] + record.seconds["data_wait"]) * share / (1 - share)
        affordable = record.seconds["eval"] + self.eval_seconds <= allowed
        return affordable and record.step - record.evaluated_step >= self.interval()

    def _fixed_time_has_come(self) -> bool:
        if self._config.eval_every:
            return self._record.step % self.interval() == 0
        return time.monotonic() - self._paused_at >= (self._config.eval_pause or 0)

    def _offer_is_due(self) -> bool:
        record = self._record
        if self._is_fixed:
            return self._fixed_time_has_come()
        watcher_is_idle = not record.kept or record.kept[-1] in record.scored
        steps_since_save = record.step - (record.kept[-1] if record.kept else 0)
        return watcher_is_idle and steps_since_save >= self._interval_for(self.save_seconds)

    def _interval_for(self, cost_seconds: float) -> int:
        return self._assignment.eval_interval(self.step_seconds, cost_seconds)
