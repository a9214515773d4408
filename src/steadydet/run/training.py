"""The training loop. There is one, and `Training.run` reads top to bottom."""

import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

from steadydet.config.load import save_config
from steadydet.core.errors import DoesNotFitError, InputError, SteadydetError
from steadydet.core.files import write_json
from steadydet.data.batches import Augmentation, TrainingBatches
from steadydet.data.sample import Sample
from steadydet.report.events import Events
from steadydet.run.assignment import fixed_settings
from steadydet.run.checkpoints import Checkpoints
from steadydet.run.folder import Best, Record, RunFolder
from steadydet.run.governor import Governor, Phase
from steadydet.run.probe import gives_finite_losses
from steadydet.run.schedule import rate_factor
from steadydet.run.startup import Ready, resources_key
from steadydet.run.step import StepResult, train_step
from steadydet.run.stop import Interrupted, StopRequest
from steadydet.run.unreadable import UnreadableImages
from steadydet.run.workplace import Workplace

_LONGEST_NON_FINITE_STREAK = 10
_SMOOTHED_STEPS = 20


class Training:
    def __init__(
        self, ready: Ready, folder: RunFolder, place: Workplace, events: Events, started: float
    ) -> None:
        self._folder, self._place, self._events = folder, place, events
        self._assignment = assignment = ready.assignment
        self._config = config = assignment.config
        self._learner, self._evaluator, self._plan = ready.learner, ready.evaluator, ready.plan
        self._steps = assignment.steps
        self._record = record = assignment.saved or Record(
            requested=assignment.requested,
            resolved=fixed_settings(config),
            data_digests=assignment.data_digests(),
        )
        self._started = started - record.seconds["total"]
        self._batches = TrainingBatches(
            assignment.training,
            batch=config.batch,
            size=assignment.size,
            augmentation=Augmentation(**config.augment.model_dump()),
            seed=config.seed,
            masks=assignment.name.masks,
        )
        self._governor = Governor(self._learner.model, place, ready.forecast, events)
        if record.micro_batch and record.resources == resources_key(assignment, place):
            self._governor.resume_at(record.micro_batch)
        record.resources = resources_key(assignment, place)
        record.planned_micro_batch = ready.forecast.pace.micro_batch
        self._samples = self._governor.samples(self._batches.jobs(record.step, self._steps))
        self._unreadable = UnreadableImages(events, record.unreadable_images)
        self._stop = StopRequest()
        self._checkpoints = Checkpoints(folder, self._learner, config.checkpoint, events)
        self._eval_seconds = ready.plan["eval_seconds"]
        self._step_seconds, self._mean_loss, self._steps_timed = 0.0, 0.0, 0
        self._warned_of_cost = False

    def run(self) -> dict[str, Any]:
        record = self._record
        self._begin()
        try:
            with self._stop:
                while True:
                    self._stop.check()
                    if self._evaluation_is_due():
                        self._evaluate()
                    if record.step >= self._steps or self._out_of_patience():
                        break
                    self._step()
                    if self._checkpoints.is_due():
                        self._save()
                self._save(required=True)
        except Interrupted as interruption:
            self._save()
            interruption.summary = self._end("interrupted")
            raise
        except SteadydetError as error:
            if isinstance(error, DoesNotFitError | InputError) and not self._learner.mid_update:
                with suppress(DoesNotFitError):
                    self._save()
            self._end("failed", error=str(error))
            raise
        finally:
            self._samples.close()
            self._governor.close()
        return self._end("completed" if record.step >= self._steps else "early_stopped")

    def _begin(self) -> None:
        folder, record = self._folder, self._record
        record.non_finite_streak = 0
        try:
            folder.commit(record)
            save_config(self._config, folder.path / "config.yaml")
            self._events.log_to(folder.path / "events.jsonl")
        except OSError as error:
            raise SteadydetError(
                f"Cannot write in {folder.path} ({error.strerror}). "
                "Make room, or choose another --out."
            ) from error
        message = f"Saving to {folder.path}."
        if record.step:
            again = "is already at" if record.step >= self._steps else "resumes from"
            message = f"{folder.path} {again} step {record.step:,} of {self._steps:,}."
        if self._out_of_patience():
            message = (
                f"{folder.path} ran out of patience at step {record.step:,}. To train on, start a "
                f"new run with --weights {folder.path} and another --out."
            )
        self._events.emit("start", step=record.step, steps=self._steps, message=message)

    def _step(self) -> None:
        record, config = self._record, self._config
        start = time.perf_counter()
        with self._clock("data_wait"):
            samples = list(islice(self._samples, config.batch))
        waited = time.perf_counter() - start
        for sample in samples:
            if sample.fault:
                self._unreadable.note(sample, self._batches.split, "it adds nothing to its batches")
        canvas = self._batches.plan(record.step).canvas
        rate = rate_factor(config.schedule, record.step, self._steps)
        with self._clock("train"):
            result = train_step(self._learner, self._governor, samples, canvas, rate, self._stop)
            record.step += 1
            record.non_finite_streak = record.non_finite_streak + 1 if result.suspects else 0
            ram = self._governor.review(Phase.STEP)
        if result.suspects:
            self._skip(result)
        elif result.losses:
            self._report_step(result, samples, rate, ram, waited, time.perf_counter() - start)

    def _skip(self, result: StepResult) -> None:
        record = self._record
        record.skipped_steps += 1
        paths = list(dict.fromkeys(str(sample.job.path) for sample in result.suspects))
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
        samples: list[Sample],
        rate: float,
        ram: int,
        waited: float,
        seconds: float,
    ) -> None:
        loss, left = sum(result.losses.values()), self._steps - self._record.step
        self._steps_timed += 1
        weight = 1 / min(self._steps_timed, _SMOOTHED_STEPS)
        self._mean_loss += weight * (loss - self._mean_loss)
        # The first step also starts the workers, so the second replaces it.
        weight = 1 / min(max(self._steps_timed - 1, 1), _SMOOTHED_STEPS)
        self._step_seconds += weight * (seconds - self._step_seconds)
        evaluations_left = left // self._eval_interval() + 1
        identity = repr([(sample.job.image, sample.job.seed) for sample in samples])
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
            images_per_second=round(len(samples) / self._step_seconds, 2),
            seconds_left=round(left * self._step_seconds + evaluations_left * self._eval_seconds),
            ram_bytes=ram,
            ram_budget_bytes=self._place.ram.bytes,
            vram_bytes=self._place.device.take_peak_vram(),
            vram_budget_bytes=self._place.device.vram_budget,
        )

    def _eval_interval(self) -> int:
        step_seconds = self._step_seconds or self._plan["step_seconds"]
        measured = self._assignment.eval_interval(step_seconds, self._eval_seconds)
        return measured if self._config.eval_every else self._record.eval_interval or measured

    def _evaluation_is_due(self) -> bool:
        record = self._record
        if not self._evaluator or record.step == record.evaluated_step:
            return False
        if record.step >= self._steps:
            return True
        if record.non_finite_streak:
            return False
        if self._config.eval_every:
            return record.step % self._eval_interval() == 0
        return record.step - record.evaluated_step >= self._eval_interval()

    def _evaluate(self) -> None:
        assert self._evaluator
        record, start = self._record, time.perf_counter()
        saved = self._save(required=record.step >= self._steps)
        with self._clock("eval"), self._learner.averaged() as model:
            result = self._evaluator.run(model, self._governor, self._unreadable, self._stop)
        self._eval_seconds = time.perf_counter() - start
        score = result["metrics"][self._evaluator.iou_types[-1]]["AP"]
        improved = record.best is None or score > record.best.score
        is_best = saved and (record.best is None or score >= record.best.score)
        if is_best:
            record.best = Best(step=record.step, score=score, result=result)
        record.evaluations += 1
        record.evaluations_since_best = 0 if improved else record.evaluations_since_best + 1
        record.evaluated_step = record.step
        if self._step_seconds:
            record.eval_interval = self._assignment.eval_interval(
                self._step_seconds, self._eval_seconds
            )
        self._events.emit(
            "evaluation", step=record.step, best=is_best, seconds=self._eval_seconds, **result
        )
        self._warn_of_cost()
        if saved:
            self._save()

    def _warn_of_cost(self) -> None:
        between = self._eval_interval() * self._step_seconds
        too_often = self._config.eval_every and 0 < between < self._eval_seconds
        if too_often and self._record.step < self._steps and not self._warned_of_cost:
            self._warned_of_cost = True
            self._events.say(
                "Evaluation takes over half of the clock at this --eval-every. Without that "
                "option, it is held to --eval-share."
            )

    def _out_of_patience(self) -> bool:
        patience = self._config.patience
        return patience is not None and self._record.evaluations_since_best >= patience

    def _save(self, *, required: bool = False) -> bool:
        """False if this step could not be saved, or its weights are not fit to go on from."""
        record = self._record
        if not record.step or (record.non_finite_streak and not required):
            return False
        with self._clock("checkpoint"):
            check = partial(gives_finite_losses, self._learner.model, self._place.device)
            if record.step not in record.kept and not self._governor.survive(check, Phase.SAVING):
                if required:
                    raise self._diverged(f"the weights of step {record.step:,} give no finite loss")
                return False
            self._update_record()
            return self._checkpoints.save(record, required=required)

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
            "samples": record.step * self._config.batch,
            "batch": self._config.batch,
            "micro_batch": record.micro_batch,
            "evaluations": record.evaluations,
            "best_step": record.best.step if record.best else None,
            "saved_step": record.kept[-1] if record.kept else None,
            "max_dets": self._config.max_dets,
            "metrics": best["metrics"],
            "per_class": best["per_class"],
            "weights_sha256": record.weights_sha256,
            "skipped_steps": record.skipped_steps,
            "unreadable_images": len(record.unreadable_images),
            "peak_ram_bytes": record.peak_ram_bytes,
            "ram_budget_bytes": self._place.ram.bytes,
            "seconds": dict(record.seconds),
        }
        self._events.emit("end", status=status, step=record.step, **details)
        try:
            write_json(self._folder.path / "summary.json", summary)
        except OSError as error:
            self._events.say(f"Could not write summary.json ({error.strerror}).")
        return summary

    @contextmanager
    def _clock(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._record.seconds[name] += time.perf_counter() - start
