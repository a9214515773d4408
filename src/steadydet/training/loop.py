"""The training loop. There is one, and `Training._loop` reads top to bottom."""

import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from steadydet.config.load import save_config
from steadydet.core.errors import DoesNotFitError, InputError, SteadydetError, first_line
from steadydet.core.files import unwritable_folder, write_json
from steadydet.data.loading.batches import BatchPlan
from steadydet.data.worker import WorkerFailedError
from steadydet.engine.feed import Feed
from steadydet.engine.probe import gives_finite_losses
from steadydet.engine.step import StepResult, train_step
from steadydet.inference.batching import EvaluationContext
from steadydet.metrics.diagnosis import Diagnosis
from steadydet.run_folder.folder import Record, RunFolder
from steadydet.run_folder.standings import Standings
from steadydet.run_folder.watch_link import Beat, WatchFolder
from steadydet.runtime.forecast import PLANNED_SHARE
from steadydet.runtime.governor import Governor, Phase
from steadydet.runtime.ranks import RankLostError
from steadydet.runtime.stop import Interrupted, StopRequest
from steadydet.runtime.unreadable import UnreadableImages
from steadydet.runtime.workplace import Workplace
from steadydet.training.checkpoints import Checkpoints
from steadydet.training.resuming import fixed_settings, note_images
from steadydet.training.schedule import rate_factor
from steadydet.training.showing import Showing
from steadydet.training.startup import Ready, resources_key
from steadydet.training.timetable import Task, Timetable

_LONGEST_NON_FINITE_STREAK = 10
_SMOOTHED_STEPS = 20
_WAIT_SECONDS = 0.25
_ABOUT_THE_SCORE = ("protocol", "estimate", "images", "total_images", "intervals")


class Training:
    """Every rank runs this loop. The leader chooses each task, and only the leader saves."""

    def __init__(self, ready: Ready, folder: RunFolder, place: Workplace, started: float) -> None:
        self._folder, self._place = folder, place
        self._ranks, self._events = place.ranks, place.events
        self._config = config = ready.assignment.config
        self._learner, self._evaluator = ready.learner, ready.evaluator
        self._steps, self._schedule = ready.assignment.steps, ready.assignment.schedule
        self._record = record = _opening_record(ready, place)
        self._started = started - record.seconds["total"]
        self._assignment, self._batches = ready.assignment, ready.assignment.batches()
        self._governor = Governor(self._learner.model, place, ready.forecast)
        if record.resources != (resources := resources_key(ready.assignment, place)):
            record.resources, record.eval_interval, record.eval_seconds = resources, None, None
        elif record.micro_batch:
            self._governor.resume_at(record.micro_batch)
        self._feed = self._new_feed()
        self._unreadable = UnreadableImages(place.events, record.unreadable_images)
        self._stop, self._beat = StopRequest(), Beat(WatchFolder(folder.path).trainer)
        self._checkpoints = Checkpoints(
            folder, record, self._learner, config.checkpoint, place.events
        )
        self._standings = Standings(record, config, folder, place.events)
        times = {key: ready.plan[key] for key in ("step_seconds", "eval_seconds")}
        times["started"] = self._started
        self._timetable = Timetable(
            ready.assignment, record, self._standings, self._evaluator, place.events, **times
        )
        self._showing = Showing(folder.path, ready, place)
        self._spare_ram = int(PLANNED_SHARE * place.ram.bytes) - ready.forecast.ram_bytes
        self._mean_loss, self._steps_timed = 0.0, 0

    def run(self) -> dict[str, Any]:
        self._begin()
        try:
            return self._loop()
        except (Interrupted, SteadydetError):
            raise
        except Exception as error:
            if self._ranks.leads:
                cause = f"{type(error).__name__}: {first_line(error)}"
                self._events.emit("end", status="crashed", step=self._record.step, error=cause)
                self._showing.finish()
            raise
        finally:
            self._showing.close()

    def _loop(self) -> dict[str, Any]:
        # Keep catching signals while a stopped run saves, because torchrun sends one just then.
        with self._stop, self._beat if self._ranks.leads else nullcontext():
            try:
                while (task := self._next_task()) not in (Task.FINISH, Task.STOP):
                    if task is Task.STEP:
                        self._step()
                        if self._checkpoints.is_due(self._record.step):
                            self._save()
                    elif task is Task.EVALUATE:
                        self._evaluate()
                    elif task is Task.REHEARSE:
                        self._rehearse()
                    elif task is Task.REFIT:
                        self._refit()
                    elif task is Task.OFFER:
                        self._offer()
                    else:
                        self._wait_for_watcher()
                    self._showing.refresh(self._stop)
                self._save(required=task is Task.FINISH)
            except (Interrupted, SteadydetError) as error:
                raise self._cut_short(error) from error.__cause__
            finally:
                self._feed.close()
                self._governor.close()
            status = "completed" if self._record.step >= self._steps else "early_stopped"
            return self._ranks.from_leader(
                self._end("interrupted" if task is Task.STOP else status)
            )

    def _begin(self) -> None:
        folder, record = self._folder, self._record
        if not self._ranks.leads:
            return
        try:
            folder.commit(record)
            save_config(self._config, folder.path / "config.yaml")
            self._events.log_to(folder.path / "events.jsonl")
        except OSError as error:
            raise unwritable_folder(folder.path, error) from error
        message = f"Saving to {folder.path}."
        if record.kept:
            again = "is already at" if record.step >= self._steps else "resumes from"
            message = f"{folder.path} {again} step {record.step:,} of {self._steps:,}."
        if self._standings.out_of_patience:
            message = (
                f"{folder.path} ran out of patience at step {record.step:,}. To train on, start a "
                f"new run with --weights {folder.path} and another --out."
            )
        self._events.emit("start", step=record.step, steps=self._steps, message=message)
        self._showing.begin(record.step)

    def _next_task(self) -> Task:
        self._stop.check()
        peak = self._place.report_to_leader(self._unreadable)
        self._record.peak_ram_bytes = max(self._record.peak_ram_bytes, peak)
        task = self._timetable.next_task() if self._ranks.leads else Task.STEP
        stops = self._events.stop_requested and task is not Task.FINISH
        return self._ranks.from_leader(Task.STOP if stops else task)

    def _step(self) -> None:
        record, feed = self._record, self._feed
        start, waited_before = time.perf_counter(), feed.waited_seconds
        batch, samples = feed.next_batch()
        for sample in samples:
            if sample.fault:
                split, image = self._batches.split, sample.plan.first.image
                self._unreadable.note(split, image, sample.fault, "it adds nothing to its batches")
        rate = rate_factor(self._schedule, record.step, self._steps, self._batches.steps_per_epoch)
        result = train_step(self._learner, self._governor, samples, batch, rate, self._stop, feed)
        record.step += 1
        record.non_finite_streak = record.non_finite_streak + 1 if result.suspects else 0
        ram = self._governor.review(Phase.STEP)
        seconds, waited = time.perf_counter() - start, feed.waited_seconds - waited_before
        record.seconds["data_wait"] += waited
        record.seconds["train"] += seconds - waited
        if result.suspects:
            self._skip(result)
        elif result.losses:
            self._report_step(result, batch, rate, ram, waited, seconds)
            self._showing.show_inputs(record.step, samples)

    def _skip(self, result: StepResult) -> None:
        record = self._record
        record.skipped_steps += 1
        paths = list(dict.fromkeys(result.suspects))
        terms = ", ".join(f"{name} {value:.3g}" for name, value in result.losses.items())
        self._events.emit(
            "non_finite",
            step=record.step,
            images=paths,
            message=f"Step {record.step:,} is skipped: its loss or gradient is not finite "
            f"({terms}). Images: {', '.join(paths)}",
        )
        if record.non_finite_streak >= min(_LONGEST_NON_FINITE_STREAK, self._steps):
            raise self._diverged(f"{record.non_finite_streak} steps in a row were not finite")

    def _diverged(self, cause: str) -> SteadydetError:
        return SteadydetError(
            f"Stopped: {cause}. The last good checkpoint: {self._checkpoints.last(self._record)}. "
            f"Start a new run with a lower --set optimizer.lr=... (it was "
            f"{self._config.optimizer.lr:.3g}), or with --precision fp32."
        )

    def _report_step(
        self,
        result: StepResult,
        batch: BatchPlan,
        rate: float,
        ram: int,
        waited: float,
        seconds: float,
    ) -> None:
        loss, timetable = sum(result.losses.values()), self._timetable
        self._steps_timed += 1
        weight = 1 / min(self._steps_timed, _SMOOTHED_STEPS)
        self._mean_loss += weight * (loss - self._mean_loss)
        # The first step's time includes starting the workers, so the second step's replaces it.
        weight = 1 / min(max(self._steps_timed - 1, 1), _SMOOTHED_STEPS)
        timetable.step_seconds += weight * (seconds - timetable.step_seconds)
        identity = repr([(plan.first.image, plan.seed) for plan in batch.members])
        self._events.emit(
            "step",
            step=self._record.step,
            steps=self._steps,
            loss=loss,
            mean_loss=self._mean_loss,
            losses=result.losses,
            gradient_norm=result.gradient_norm,
            lr=rate * (self._config.optimizer.lr or 0),
            batch_id=f"{zlib.crc32(identity.encode()):08x}",
            micro_batch=self._governor.pace.micro_batch,
            seconds=round(seconds, 4),
            data_wait_seconds=round(waited, 4),
            images_per_second=round(len(batch.members) / timetable.step_seconds, 2),
            seconds_left=timetable.seconds_left(),
            ranks=self._ranks.size,
            ram_bytes=ram,
            ram_budget_bytes=self._place.ram.bytes,
            vram_bytes=self._place.device.take_peak_vram(),
            vram_budget_bytes=self._place.device.vram_budget,
        )

    def _evaluate(self) -> None:
        assert self._evaluator
        record, start = self._record, time.perf_counter()
        saved = self._save(required=record.step >= self._steps or self._standings.out_of_patience)
        diagnosis = Diagnosis(len(self._evaluator.split.store.classes))
        with self._evaluating() as context:
            scorer = self._evaluator.run(context, diagnosis=diagnosis)
            result = self._evaluator.result(scorer)
        record.evaluated_step, seconds = record.step, time.perf_counter() - start
        if self._ranks.leads:
            counts, peak = record.step < self._steps, self._evaluator.peak_ram
            self._standings.note(record.step, result, seconds, "run", counts=counts, ram_bytes=peak)
            with self._clock("eval"):
                self._showing.show_evaluation(record, diagnosis, scorer, self._governor)
            self._timetable.note_cost(time.perf_counter() - start)
        del scorer, diagnosis  # Free their memory before saving.
        if saved:
            self._save()
        self._timetable.start_pause()

    def _rehearse(self) -> None:
        assert self._evaluator
        with self._evaluating() as context:
            self._timetable.note_cost(self._evaluator.rehearse(context))

    def _refit(self) -> None:
        """Batches depend on the run's length, so those that were loaded ahead are dropped."""
        self._steps = self._record.timed_steps = self._ranks.from_leader(self._timetable.steps)
        self._timetable.steps = self._steps
        refitted = replace(self._assignment, timed_steps=self._steps)
        self._batches, self._schedule = refitted.batches(), refitted.schedule
        self._feed.close()
        self._feed = self._new_feed()

    def _new_feed(self) -> Feed:
        steps = range(self._record.step, self._steps)
        return Feed(self._batches, steps, self._governor, self._assignment.transform)

    def _offer(self) -> None:
        """Save a checkpoint for `eval --watch` to score."""
        record, start = self._record, time.perf_counter()
        record.evaluated_step = record.step
        self._save(required=record.step >= self._steps or self._standings.out_of_patience)
        self._timetable.save_seconds = time.perf_counter() - start
        self._timetable.start_pause()

    def _wait_for_watcher(self) -> None:
        if self._ranks.leads:
            self._beat.tell(waiting=True)
        self._events.progress("Waiting for the watcher's last score...")
        time.sleep(_WAIT_SECONDS)

    @contextmanager
    def _evaluating(self) -> Iterator[EvaluationContext]:
        with self._clock("eval"), self._learner.averaged() as model:
            yield EvaluationContext(
                model, self._governor, self._unreadable, self._stop, lambda: self._spare_ram
            )

    def _save(self, *, required: bool = False) -> bool:
        """Returns False if this step could not be saved, or its weights give no finite loss."""
        record, standings = self._record, self._standings
        has_trained = record.step > self._config.first_step
        if not (self._ranks.leads and has_trained) or (record.non_finite_streak and not required):
            return False
        with self._clock("checkpoint"):
            check = partial(gives_finite_losses, self._learner.model, self._place.device)
            if record.step not in record.kept and not self._governor.survive(check, Phase.SAVING):
                if required:
                    raise self._diverged(f"the weights of step {record.step:,} give no finite loss")
                return False
            self._update_record()
            if saved := self._checkpoints.save(record, standings.latest_claim, required=required):
                standings.forget_verdicts()
            return saved

    def _cut_short(self, error: Interrupted | SteadydetError) -> BaseException:
        """Save the run if its weights are sound, and return the error to raise."""
        if isinstance(error, RankLostError):  # The lost rank may just have seen Ctrl-C first.
            error = self._stop.interruption() or error
        if isinstance(error, Interrupted):
            self._save()
            error.summary = self._end("interrupted")
        else:
            is_sound = isinstance(
                error, DoesNotFitError | InputError | RankLostError | WorkerFailedError
            )
            if is_sound and not self._learner.mid_update:
                with suppress(DoesNotFitError):
                    self._save()
            self._end("failed", error=str(error))
        return error

    def _update_record(self) -> None:
        record = self._record
        record.learner = self._learner.state_numbers()
        record.micro_batch = self._governor.pace.micro_batch
        record.unreadable_images = sorted(self._unreadable.paths)
        record.peak_ram_bytes = max(record.peak_ram_bytes, self._place.watch.peak)
        record.seconds["total"] = time.perf_counter() - self._started

    def _end(self, status: str, **details: str) -> dict[str, Any]:
        record = self._record
        self._update_record()
        best = record.best.result if record.best else {"metrics": {}, "per_class": []}
        summary = {
            "version": 1,
            "status": status,
            **details,
            "run": str(self._folder.path),
            "steps": record.step,
            "samples": (record.step - self._config.first_step) * self._config.batch,
            "batch": self._config.batch,
            "micro_batch": record.micro_batch,
            "ranks": self._ranks.size,
            "evaluations": record.evaluations,
            "best_step": record.best.step if record.best else None,
            "saved_step": record.kept[-1] if record.kept else None,
            "max_dets": self._config.max_dets,
            "metrics": best["metrics"],
            "per_class": best["per_class"],
            **{key: best[key] for key in _ABOUT_THE_SCORE if key in best},
            "weights_sha256": record.weights_sha256,
            "skipped_steps": record.skipped_steps,
            "unreadable_images": len(record.unreadable_images),
            "peak_ram_bytes": record.peak_ram_bytes,
            "ram_budget_bytes": self._place.ram.total,
            "seconds": dict(record.seconds),
        }
        if not self._ranks.leads:
            return summary
        self._events.emit("end", status=status, step=record.step, **details)
        self._write_summary(summary)
        self._showing.finish()
        if self._place.watch.peak > record.peak_ram_bytes:  # Drawing the report can set the peak.
            self._write_summary(summary := summary | {"peak_ram_bytes": self._place.watch.peak})
        return summary

    def _write_summary(self, summary: dict[str, Any]) -> None:
        try:
            self._folder.mark(summary["status"])
            write_json(self._folder.path / "summary.json", summary)
        except OSError as error:
            self._events.note(f"Could not write summary.json ({error.strerror}).")

    @contextmanager
    def _clock(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._record.seconds[name] += time.perf_counter() - start


def _opening_record(ready: Ready, place: Workplace) -> Record:
    assignment = ready.assignment
    record = assignment.saved or Record(
        requested=assignment.requested,
        resolved=fixed_settings(assignment.config),
        data_digests=assignment.data_digests(),
        held_out=len(assignment.training) < len(assignment.training.store),
        step=assignment.config.first_step,
        evaluated_step=assignment.config.first_step,
        counted_step=assignment.config.first_step,
    )
    record.model, record.status, record.non_finite_streak = ready.learner.model.spec, "running", 0
    if record.time_budget != assignment.config.time:
        record.timed_from = record.step
    record.time_budget, record.timed_steps = assignment.config.time, assignment.timed_steps
    record.planned_micro_batch = ready.forecast.pace.micro_batch
    record.yardstick = ready.evaluator.yardstick if ready.evaluator else record.yardstick
    if place.ranks.leads:
        validation = None if record.held_out else assignment.validation
        note_images(record, {"data": assignment.training, "val": validation}, place.events)
    return record
