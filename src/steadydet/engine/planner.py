"""Choose the fastest pace that fits, by probing upward from one image."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from steadydet.config.schema import Resources
from steadydet.core.errors import DoesNotFitError
from steadydet.core.geometry.resize import STRIDE
from steadydet.core.sizes import MIB, round_up
from steadydet.engine.learner import Learner
from steadydet.engine.probe import Reading, probe_evaluation, probe_training, warm_up
from steadydet.models.build import build
from steadydet.models.detector import Detector
from steadydet.models.spec import ModelSpec
from steadydet.models.weights.files import Weights
from steadydet.runtime.forecast import (
    PLANNED_SHARE,
    Forecast,
    Workload,
    rough_parts,
    too_little_ram,
    too_little_vram,
)
from steadydet.runtime.out_of_memory import GPU, RAM, Exhausted
from steadydet.runtime.pace import Pace
from steadydet.runtime.workplace import Workplace

Built = TypeVar("Built")
_NOT_PROBED = Reading(0, 0, 0.0)
_SINGLE = Pace(micro_batch=1, workers=0, prefetch=0)
_CPU_PIXELS_WORTH_BATCHING = 450_000  # A CPU is kept busy by far less than a GPU is.
_IMAGES_FOR_LIVE_NORM = 4
_SMALLER_SCALES = (0.85, 0.7, 0.55, 0.4, 0.25)
_EVAL_BATCHES = (8, 4, 2)
_MOST_PREFETCH = 256 * MIB


class Planner:
    """Create the planner before the model, so that it can measure the runtime without weights."""

    def __init__(self, place: Workplace, spec: ModelSpec, workload: Workload, copies: int) -> None:
        self._place, self._spec, self._workload = place, spec, workload
        self._on_gpu = bool(place.device.vram_budget)
        self._rough = rough_parts(spec.parsed_name, workload, copies)
        self._static = {"weights": self._rough["weights"], "optimizer": self._rough["optimizer"]}
        place.device.release()
        self._runtime = place.watch.sample()

    def build(self, work: Callable[[], Built]) -> Built:
        """Run `work`, which makes the model and its state, and refuse if it exceeds a budget."""
        try:
            return self._place.guarded(work)
        except Exhausted as error:
            raise self._refusal(error.memory) from None

    def for_training(
        self,
        learner: Learner,
        resources: Resources,
        largest: int | None,
        scored: bool,
    ) -> Forecast:
        """`largest` is the micro-batch to use if it fits. With None, the planner chooses."""
        self._workload = replace(self._workload, sends_ahead=self._place.device.works_apart)
        model, workload = learner.model, self._workload
        warm_up(learner, self._place, workload.smaller_canvases)
        self._note_static(model, learner.state_bytes())

        def probe(micro_batch: int, canvas: tuple[int, int] = workload.canvas) -> Reading:
            return probe_training(learner, self._place, canvas, workload.objects, micro_batch)

        pace, reading = self._single_image(model, lambda canvas: probe(1, canvas))
        evaluation = _NOT_PROBED
        if scored:
            evaluate = partial(probe_evaluation, model, self._place)
            outcome = self._try(lambda: evaluate(workload.scored_canvas), pace)
            if isinstance(outcome, str):
                raise self._refusal_with_smaller_size(outcome, evaluate, workload.scored_canvas)
            evaluation = outcome
        pace = self._with_loader(pace, _larger(reading, evaluation), resources)
        if not pace.frugal:
            pace, reading = self._grow(pace, reading, probe, largest)
        if scored:  # Evaluation may hold no more than a step, so that both reuse the same memory.
            pace, evaluation = self._batch_evaluation(model, pace, evaluation, reading.vram)
            pace = self._with_a_batch_ahead(pace, _larger(reading, evaluation), resources)
        self._place.device.release()
        passes = workload.batch / pace.micro_batch
        forecast = self._forecast(pace, reading, evaluation)
        return replace(forecast, step_seconds=passes * reading.seconds)

    def for_inference(
        self, weights: Weights | None, resources: Resources
    ) -> tuple[Detector, Forecast]:
        """Build the model, and plan evaluation or prediction. Only the leader needs `weights`."""
        place = self._place
        if weights:  # The family's estimate knows nothing of the classes, or of other settings.
            self._static["weights"] = weights.nbytes
        model = self.build(lambda: place.device.hold(build(self._spec, weights, 0, place.events)))
        if weights:
            weights.tensors.clear()  # An old-style file is not mapped, so its tensors take RAM.
        place.ranks.copy_from_leader(model.state_dict().values())
        self._note_static(model, 0)
        pace, reading = self._single_image(model, partial(probe_evaluation, model, place))
        pace = self._with_loader(pace, reading, resources)
        pace, reading = self._batch_evaluation(model, pace, reading, place.device.vram_budget)
        pace = self._with_a_batch_ahead(pace, reading, resources)
        return model, self._forecast(pace, reading, reading)

    def _batch_evaluation(
        self, model: Detector, pace: Pace, single: Reading, most_vram: int
    ) -> tuple[Pace, Reading]:
        """Find the largest evaluation batch that fits a GPU. One image already keeps a CPU busy."""
        canvas = self._workload.scored_canvas
        for size in _EVAL_BATCHES if self._on_gpu and not pace.frugal else ():
            wider = replace(pace, eval_batch=size)
            guess = _extrapolate((0, self._idle_reading()), (1, single), size)
            if guess.vram <= most_vram and not self.shortage(guess._replace(ram=single.ram), wider):
                outcome = self._try(
                    partial(probe_evaluation, model, self._place, canvas, size), wider
                )
                if isinstance(outcome, Reading) and outcome.vram <= most_vram:
                    return wider, outcome
        return pace, single

    def _with_a_batch_ahead(self, pace: Pace, reading: Reading, resources: Resources) -> Pace:
        """Lengthen the loader's queue to an evaluation batch, unless the user chose its length."""
        if resources.prefetch or not pace.workers or pace.eval_batch == 1:
            return pace
        # The loader counts the sample that it hands over as still in the queue.
        wanted = (pace.eval_batch + 1) * self._workload.sample_bytes
        deeper = replace(pace, prefetch=max(pace.prefetch, wanted))
        return pace if self.shortage(reading, deeper) else deeper

    def _note_static(self, model: Detector, optimizer: int) -> None:
        weights = sum(tensor.nbytes for tensor in model.state_dict().values())
        self._static = {"weights": weights, "optimizer": optimizer}
        self._place.device.release()
        self._runtime = self._place.watch.sample() - (0 if self._on_gpu else weights + optimizer)

    def _single_image(
        self, model: Detector, probe: Callable[[tuple[int, int]], Reading]
    ) -> tuple[Pace, Reading]:
        for pace in (_SINGLE, replace(_SINGLE, frugal=True)):
            model.set_frugal(pace.frugal)
            outcome = self._try(lambda: probe(self._workload.canvas), pace)
            if isinstance(outcome, Reading):
                return pace, outcome
            memory = outcome
        raise self._refusal_with_smaller_size(memory, probe, self._workload.canvas)

    def _try(self, probe: Callable[[], Reading], pace: Pace) -> Reading | str:
        """Returns the probe's reading if it leaves headroom, or else the memory that is short."""
        try:
            reading = probe()
        except Exhausted as error:
            return error.memory
        return self.shortage(reading, pace) or reading

    def shortage(self, reading: Reading, pace: Pace) -> str | None:
        """The memory in which this reading leaves no headroom, if any."""
        device = self._place.device
        context = device.context_bytes  # This figure already includes headroom.
        if reading.vram - context > PLANNED_SHARE * (device.vram_budget - context):
            return GPU
        beside = self._workload.loader_bytes(pace) + self._workload.metric_bytes
        return RAM if reading.ram + beside > PLANNED_SHARE * self._place.ram.bytes else None

    def _with_loader(self, pace: Pace, reading: Reading, resources: Resources) -> Pace:
        workload, cores = self._workload, self._place.ranks.cores_for_each()
        wanted = resources.workers
        if wanted is None:  # On a CPU the model needs the cores more than the loader does.
            wanted = min(max(cores - 1, 1), 8) if self._on_gpu else max(cores // 8, 1)
        ahead = max(2 * workload.batch, 2 * wanted, 4) * workload.sample_bytes
        prefetch = resources.prefetch or min(ahead, _MOST_PREFETCH)
        choices = [
            replace(pace, workers=workers, prefetch=min(prefetch, limit))
            for workers in range(wanted, 0, -1)
            for limit in (prefetch, workers * workload.sample_bytes)
        ]
        chosen = next((c for c in choices if not self.shortage(reading, c)), pace)
        if chosen.workers < (resources.workers or 0) or chosen.prefetch < (resources.prefetch or 0):
            self._place.events.note(
                "The budget has no room for all the workers and prefetch that were asked for."
            )
        return chosen

    def _grow(
        self, pace: Pace, reading: Reading, probe: Callable[[int], Reading], largest: int | None
    ) -> tuple[Pace, Reading]:
        """Raise the micro-batch. A size is probed only if earlier readings say that it fits."""
        batch = self._workload.batch
        if largest is None:
            worthwhile = _CPU_PIXELS_WORTH_BATCHING // self._workload.pixels
            worthwhile = max(worthwhile, _IMAGES_FOR_LIVE_NORM * self._spec.has_live_norm)
            largest = batch if self._on_gpu else max(worthwhile, 1)
            sizes = sorted({-(-batch // parts) for parts in range(1, batch + 1)})  # Even pieces.
        else:
            sizes = list(range(1, batch + 1))
        sizes = [size for size in sizes if size <= largest]
        origin = (0, self._idle_reading())
        while True:
            line = (origin, (pace.micro_batch, reading))
            within_reach = [
                size
                for size in sizes
                if pace.micro_batch < size <= 4 * pace.micro_batch
                and not self.shortage(_extrapolate(*line, size), replace(pace, micro_batch=size))
            ]
            if not within_reach:
                return pace, reading
            larger = replace(pace, micro_batch=within_reach[-1])
            outcome = self._try(partial(probe, larger.micro_batch), larger)
            if isinstance(outcome, Reading):
                origin, pace, reading = line[1], larger, outcome
            else:
                sizes = [size for size in sizes if size < larger.micro_batch]

    def _refusal_with_smaller_size(
        self, memory: str, probe: Callable[[tuple[int, int]], Reading], full: tuple[int, int]
    ) -> DoesNotFitError:
        """Find the largest size that fits, and work out from it what the `full` canvas needs."""
        pace = replace(_SINGLE, frugal=True)
        for scale in _SMALLER_SCALES:
            width, height = (round_up(int(side * scale), STRIDE) for side in full)
            reading = self._try(lambda: probe((width, height)), pace)  # noqa: B023
            if isinstance(reading, Reading):
                break
        else:
            return self._refusal(memory)
        # Padding can enlarge an image, so advise a size a little under the one that was probed.
        short, long = (max(int(side * scale) // 64 * 64, 32) for side in self._spec.size)
        idle = self._idle_reading()
        at_most = _extrapolate((0, idle), (width * height, reading), full[0] * full[1])
        needed = at_most.vram - idle.vram if self._on_gpu else at_most.ram - idle.ram
        return self._refusal(memory, needed, (short, long))

    def _idle_reading(self) -> Reading:
        static = sum(self._static.values())
        if self._on_gpu:
            return Reading(self._runtime, self._place.device.context_bytes + static, 0.0)
        return Reading(self._runtime + static, 0, 0.0)

    def _parts(self, pace: Pace, activations: int) -> tuple[dict[str, int], dict[str, int]]:
        on_device = self._static | {"activations": activations}
        host = {
            "loader": self._workload.loader_bytes(pace),
            "evaluation": self._workload.metric_bytes,
        }
        if self._on_gpu:
            context = {"context": self._place.device.context_bytes}
            return {"runtime": self._runtime} | host, context | on_device
        return {"runtime": self._runtime} | on_device | host, {}

    def _forecast(self, pace: Pace, step: Reading, evaluation: Reading) -> Forecast:
        idle, peak = self._idle_reading(), _larger(step, evaluation)
        if self._on_gpu:
            ram, vram = self._parts(pace, step.vram - idle.vram)
            ram["runtime"], vram["evaluation"] = peak.ram, peak.vram - step.vram
        else:
            ram, vram = self._parts(pace, step.ram - idle.ram)
            ram["evaluation"] += peak.ram - step.ram
        return Forecast(pace, self._workload, ram, vram, image_seconds=evaluation.seconds)

    def _refusal(
        self, memory: str, activations: int | None = None, size: tuple[int, int] | None = None
    ) -> DoesNotFitError:
        estimated = self._rough["activations"]
        ram, vram = self._parts(_SINGLE, estimated if activations is None else activations)
        device = self._place.device
        if memory == GPU:
            return too_little_vram(device.vram_budget, vram, size, device.other_users())
        if self._on_gpu:  # CUDA's libraries load on first use, and the weights pass through RAM.
            ram["runtime"] = self._place.watch.peak + self._static["weights"]
        return too_little_ram(self._place.ram, ram, size)


def _larger(one: Reading, other: Reading) -> Reading:
    return Reading(max(one.ram, other.ram), max(one.vram, other.vram), 0.0)


def _extrapolate(low: tuple[int, Reading], high: tuple[int, Reading], at: int) -> Reading:
    reach = (at - high[0]) / (high[0] - low[0])
    ram, vram = (b + max(b - a, 0) * reach for a, b in zip(low[1][:2], high[1][:2], strict=True))
    return Reading(int(ram), int(vram), 0.0)
