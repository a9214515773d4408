"""Hold the budget while running: give up speed under pressure, and take it back afterwards."""

import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import asdict
from enum import Enum
from functools import partial

from steadydet.core.errors import DoesNotFitError
from steadydet.core.sizes import MIB, format_bytes
from steadydet.data.loading.loader import Loader
from steadydet.data.loading.sample import NO_ROOM, Sample, SamplePlan, load_sample
from steadydet.memory.machine import tightest_limit
from steadydet.models.detector import Detector
from steadydet.report.text import holders
from steadydet.runtime.forecast import PLANNED_SHARE, Forecast, sufficient_budget
from steadydet.runtime.heap import LEAST_ROOM, Heap
from steadydet.runtime.out_of_memory import GPU, PINNED, Exhausted, Result, attempt
from steadydet.runtime.pace import Pace
from steadydet.runtime.workplace import Workplace

_PRESSURE_SHARE = 0.97
_MACHINE_CHECK_SECONDS = 1.0
_CLOSELY_WATCHED_STEPS = 5
_FIRST_CALM_STEPS = 20
_PLAIN_RETRIES = 3  # Another program may have taken the memory only for a moment.
_RETRY_SECONDS = 0.5


class Phase(Enum):
    LOADING = "loading"
    STEP = "a training step"
    UPDATE = "the optimizer step"
    EVALUATION = "evaluation"
    SCORING = "scoring"
    SAVING = "saving"


class Governor:
    def __init__(self, model: Detector, place: Workplace, forecast: Forecast) -> None:
        self.device, self.ranks, self.pace = place.device, place.ranks, forecast.pace
        self._model, self._place, self._forecast = model, place, forecast
        self._given_up: list[Pace] = []  # The faster paces to return to, the fastest first.
        self._calm_steps = self._calm_peak = 0
        self._calm_needed, self._took_back = _FIRST_CALM_STEPS, False
        self._machine, self._next_machine_check = tightest_limit(), 0.0
        self._heap, self._easy_steps = Heap(forecast), 0
        model.set_frugal(self.pace.frugal)
        self.loader = Loader(self.pace.workers, self.pace.prefetch, place.events)

    def close(self) -> None:
        self._heap.hand_back()
        self.loader.close()

    def resume_at(self, micro_batch: int) -> None:
        """Continue with the micro-batch that the run was saved with, until there is room again."""
        while self.pace.micro_batch > micro_batch and (
            half := self.pace.with_smaller_micro_batch()
        ):
            self._give_up(half, "Memory was short when the run was saved")

    def samples(self, plans: Iterable[SamplePlan]) -> Generator[Sample, None, None]:
        with closing(self.loader.stream(plans)) as stream:
            for sample in stream:
                if sample.fault == NO_ROOM:
                    sample = self._load_again(sample.plan)
                yield sample

    def survive(self, work: Callable[[], Result], phase: Phase) -> Result:
        """Run `work`. If memory runs out, make room and repeat it, so it must be safe to repeat."""
        if phase in (Phase.EVALUATION, Phase.SAVING):
            self._place.watch.relaxed = False
            self._heap.hand_back()
        retries = _PLAIN_RETRIES
        while True:
            try:
                return attempt(work)
            except Exhausted as error:
                memory = error.memory
            had_graphs = memory == GPU and bool(self.device.graphs)
            if had_graphs:
                self.device.graphs.clear()
            self.device.release()
            reason = f"Ran out of {memory} in {phase.value}"
            lighter = self._smaller_pieces(phase) if memory == GPU or self.device.uses_ram else None
            lighter = lighter or (None if memory == GPU else self.pace.with_less_loading())
            if had_graphs:
                self._tell(reason, "redoing it without CUDA graphs")
            elif memory == PINNED and self.device.pins_memory:
                self.device.pins_memory = False
                self._tell(reason, "redoing it with ordinary memory for copies")
            elif lighter:
                self._give_up(lighter, reason, "redoing it with ")
            elif retries:
                retries -= 1
                self._tell(reason, "freed the caches, and redoing it")
                time.sleep(_RETRY_SECONDS * (memory == GPU))
            else:
                raise self._nothing_left(f"{reason}, even with one image at a time", memory == GPU)

    def review(self, phase: Phase) -> int:
        """Call after each step or evaluated image. Returns the RAM peak since the last call."""
        peak, budget = self._place.watch.take_recent_peak(), self._place.ram.bytes
        if time.monotonic() >= self._next_machine_check:
            self._machine = tightest_limit()
            self._next_machine_check = time.monotonic() + _MACHINE_CHECK_SECONDS
        self._tidy(phase, peak)
        if peak > _PRESSURE_SHARE * budget:
            reason = f"RAM reached {format_bytes(peak)} of its {format_bytes(budget)} budget"
        elif self._machine.free < self._machine_reserve():
            reason = f"Only {format_bytes(self._machine.free)} is left of the {self._machine.name}"
        else:
            if phase is Phase.STEP:
                self._speed_up_if_calm(peak)
            return peak
        self._calm_steps = self._calm_peak = 0
        self._next_machine_check = 0.0
        lighter = self.pace.with_less_loading()
        if self.device.uses_ram:
            lighter = lighter or self._smaller_pieces(phase)
        if lighter:
            self._give_up(lighter, reason)
        elif peak > budget:
            raise self._nothing_left(f"{reason}, with nothing left to shed", on_gpu=False)
        return peak

    def _tidy(self, phase: Phase, peak: int) -> None:
        """Far from every limit, save time: sample memory less often, and keep freed blocks."""
        room = min(self._place.ram.bytes - peak, self._machine.free - self._machine_reserve())
        is_roomy, is_step = room > LEAST_ROOM, phase is Phase.STEP
        self._easy_steps = self._easy_steps + 1 if is_roomy and is_step else 0
        self._place.watch.relaxed = self._easy_steps > _CLOSELY_WATCHED_STEPS
        self._heap.tidy(peak, is_roomy=is_roomy, is_step=is_step)

    def _smaller_pieces(self, phase: Phase) -> Pace | None:
        """A slower pace that reduces this phase's memory, or None if there is none."""
        if phase is Phase.STEP:
            return self.pace.with_smaller_micro_batch() or self.pace.made_frugal()
        if phase is Phase.EVALUATION:
            return self.pace.with_smaller_eval_batch() or self.pace.made_frugal()
        return self.pace.made_frugal() if phase is Phase.SAVING else None

    def _load_again(self, plan: SamplePlan) -> Sample:
        reason = f"Ran out of RAM in loading {plan.first.path}"
        if lighter := self.pace.with_less_loading():
            self._give_up(lighter, reason, "redoing it with ")
        else:
            self._tell(reason, "redoing it")
        return self.survive(partial(load_sample, plan), Phase.LOADING)

    def _machine_reserve(self) -> float:
        """If the machine has less than this free, other programs have taken the run's room."""
        return min(256 * MIB, 0.03 * self._machine.total)

    def _speed_up_if_calm(self, peak: int) -> None:
        if not self._given_up:
            return
        self._calm_steps, self._calm_peak = self._calm_steps + 1, max(self._calm_peak, peak)
        if self._calm_steps < self._calm_needed:
            return
        faster = self._given_up[-1]
        cost = self._forecast.ram_at(faster) - self._forecast.ram_at(self.pace)
        fits = self._calm_peak + cost <= PLANNED_SHARE * self._place.ram.bytes
        self._calm_steps = self._calm_peak = 0
        if fits and cost + 2 * self._machine_reserve() < self._machine.free:
            self._given_up.pop()
            self._took_back = True
            self._change(faster, "There is room again", "")

    def _give_up(self, lighter: Pace, reason: str, lead: str = "") -> None:
        if self._took_back:  # The last speed-up came too early, so wait longer for the next.
            self._calm_needed, self._took_back = 2 * self._calm_needed, False
        self._calm_steps = self._calm_peak = 0
        self._given_up.append(self.pace)
        self._change(lighter, reason, lead)

    def _change(self, pace: Pace, reason: str, lead: str) -> None:
        action, self.pace = lead + pace.change_from(self.pace), pace
        self._model.set_frugal(pace.frugal)
        self.loader.resize(pace.workers, pace.prefetch)
        self._tell(reason, action)

    def _tell(self, reason: str, action: str) -> None:
        self._place.events.emit("memory", message=f"{reason}: {action}.", **asdict(self.pace))

    def _nothing_left(self, cause: str, on_gpu: bool) -> DoesNotFitError:
        if on_gpu and self._forecast.vram_parts:
            parts, others = self._forecast.vram_parts, self.device.other_users()
            fix = f"Free {format_bytes(sum(parts.values()) / PLANNED_SHARE)} on the GPU"
        else:
            parts = self._forecast.ram_parts
            others = f" Of the {self._machine.name}, {format_bytes(self._machine.free)} is left."
            need = max(self._place.watch.peak, self._forecast.ram_bytes)
            need = sum(self._place.ram.for_machine({"peak": need}).values())
            fix = f"Make room for --ram {sufficient_budget(need, 0) // MIB}M"
        return DoesNotFitError(
            f"{cause}. The plan was: {holders(parts)}.{others} {fix}, or use a smaller --size."
        )
