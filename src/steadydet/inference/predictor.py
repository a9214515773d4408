"""A model that is built, probed and ready for images. This is where predicting needs torch."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from steadydet.config.options import PredictOptions
from steadydet.core.errors import DoesNotFitError
from steadydet.core.geometry.instances import Detections, Floats
from steadydet.core.geometry.paste import SoftDetections
from steadydet.core.sizes import MIB, format_bytes
from steadydet.data.pixels.decode import UnreadableImageError
from steadydet.data.pixels.image_inputs import Input, Inputs
from steadydet.data.pixels.photo import Photo
from steadydet.engine.planner import Planner
from steadydet.inference.batching import EvaluationContext
from steadydet.inference.detecting import Finder, ViewDetections, needed_scale, view_canvas
from steadydet.inference.overlap import Steps, overlapped
from steadydet.inference.stored_model import find_model
from steadydet.inference.tracking import TrackIds
from steadydet.memory.budget import Budget
from steadydet.report.events import Events
from steadydet.run_folder.recipe import stored_recipe
from steadydet.run_folder.thresholds import best_thresholds
from steadydet.runtime.device_choice import open_device
from steadydet.runtime.forecast import PLANNED_SHARE, Forecast, sufficient_budget, worst_workload
from steadydet.runtime.governor import Governor, Phase
from steadydet.runtime.ranks import Ranks
from steadydet.runtime.stop import StopRequest
from steadydet.runtime.unreadable import UnreadableImages
from steadydet.runtime.workplace import Workplace, workplace_on

_FILLED_SHARE = 0.96  # Just under the share at which the governor starts to give up speed.


class Outcome(NamedTuple):
    image: Input
    photo: Photo | None
    detections: Detections
    error: UnreadableImageError | DoesNotFitError | None = None
    capped: bool = False
    notes: tuple[str, ...] = ()  # The caller shows these, so that they keep the images' order.
    picture: str | None = None
    track_ids: TrackIds | None = None


class Painter(Protocol):
    def peak_bytes(self, photo: Photo) -> int: ...

    def paint(self, outcome: Outcome) -> Outcome:
        """Called in order, perhaps on another thread, for each image that has a result."""


class _Opened(NamedTuple):
    """Each image is opened only once, because Pillow can accept a damaged one on a second try."""

    image: Input
    photo: Photo | None
    error: Exception | None = None


class Predictor:
    def __init__(self, source: str, options: PredictOptions, ram: Budget, events: Events) -> None:
        self._device = open_device(options, Ranks(), events)
        with workplace_on(self._device, ram, Ranks(), events) as place:
            weights, spec = find_model(source, options, events)
            self.spec, self.path, self.recipe = spec, weights.path, stored_recipe(weights.path)
            self._best_thresholds: Floats | None = None
            self.threshold_of(options, events)  # Refuse before the slow probe.
            planner = Planner(place, spec, worst_workload(spec.resizing), copies=0)
            in_process = options.model_copy(update={"workers": 0})
            self._model, self._forecast = planner.for_inference(weights, in_process)
            if self._forecast.pace.eval_batch > 1:  # The caller may never send a batch.
                place.device.release()
            chosen = {"device": place.device.name, "precision": place.device.precision}
            self.options = options.model_copy(update=chosen | {"tile": spec.tile or None})
            self.peak_ram_bytes = place.watch.peak

    def threshold_of(self, options: PredictOptions, events: Events) -> float | Floats:
        if options.threshold != "best":
            return options.threshold
        if self._best_thresholds is None:
            self._best_thresholds = best_thresholds(self.path, self.spec.classes, events)
        return self._best_thresholds

    @contextmanager
    def working(
        self, ram: Budget, events: Events, stop: StopRequest
    ) -> Iterator["PredictionSession"]:
        """Open a session. Outside a session, nothing watches memory or caps the GPU."""
        with (
            workplace_on(self._device, ram, Ranks(), events) as place,
            closing(Governor(self._model, place, self._forecast)) as governor,
        ):
            unreadable, spare_ram = UnreadableImages(events), partial(_spare_ram, place)
            context = EvaluationContext(self._model, governor, unreadable, stop, spare_ram)
            try:
                threshold_of = partial(self.threshold_of, events=events)
                yield PredictionSession(context, place, self._forecast, threshold_of)
            finally:
                self.peak_ram_bytes = max(self.peak_ram_bytes, place.watch.peak)


@dataclass(frozen=True)
class PredictionSession:
    _context: EvaluationContext
    _place: Workplace
    _forecast: Forecast
    _threshold_of: Callable[[PredictOptions], float | Floats]

    def outcomes(
        self,
        inputs: Inputs,
        options: PredictOptions,
        progress: Callable[[str], None],
        begin: Callable[[Input], None] = lambda image: None,
        painter: Painter | None = None,
    ) -> Generator[Outcome, None, None]:
        """Yields an outcome for each image, in order. A damaged or huge image gets an `error`.

        Only a list is read ahead: another iterable may reuse a buffer, or wait for a result.
        """
        finder = Finder(self._context, options.tile, self._threshold_of(options), progress)

        def paste(opened: _Opened, views: ViewDetections) -> Outcome:
            image, pasted = opened.image, finder.objects(views).pasted()
            note = f"{image.name} has several frames; only the first is used."
            notes = (note,) if views.has_more_frames else ()
            return Outcome(image, opened.photo, pasted, None, views.capped, notes)

        def paint(outcome: Outcome) -> Outcome:
            return painter.paint(outcome) if painter else outcome

        def alone(opened: _Opened) -> Outcome:
            begin(opened.image)
            try:
                outcome = paste(opened, self._find(finder, opened))
            except (UnreadableImageError, _TooLargeError) as error:
                image, photo, _ = opened
                nothing = SoftDetections.nothing(photo.size if photo else (0, 0))
                pasted = nothing.pasted(masks=self._context.model.spec.masks)
                notes = (f"No result for {image.name}: {error}.",)
                return Outcome(image, photo, pasted, error.with_traceback(None), notes=notes)
            self._context.governor.review(Phase.EVALUATION)
            return paint(outcome)

        images = map(_open, inputs)
        if inputs.total in (None, 1):
            yield from map(alone, images)
            return
        steps = Steps(
            photo=lambda opened: opened.photo,
            alone=alone,
            finish=lambda opened, views: paint(paste(opened, views)),
            finishing_bytes=lambda photo: painter.peak_bytes(photo) if painter else 0,
            begin=lambda opened: begin(opened.image),
        )
        yield from overlapped(images, steps, finder)

    def has_room(self, extra: int) -> bool:
        return self._place.watch.sample() + extra <= _FILLED_SHARE * self._place.ram.bytes

    def check_room(self, photo: Photo, extra: int) -> None:
        """Raises DoesNotFitError unless `extra` bytes more fit in the budget."""
        if not self.has_room(extra):
            budget, need = self._place.ram.bytes, self._place.watch.sample() + extra
            enough = sufficient_budget(need, budget)
            raise _TooLargeError(
                f"its {photo.size[0]:,} x {photo.size[1]:,} pixels need {format_bytes(need)} of "
                f"RAM in all, and the budget is {format_bytes(budget)}; use --ram {enough // MIB}M",
                {"ram_bytes": need, "suggested_ram_bytes": enough},
            )

    def _find(self, finder: Finder, opened: _Opened) -> ViewDetections:
        """Raises the error of opening the image, or `_TooLargeError`, before it decodes."""
        if opened.error:
            raise opened.error
        assert opened.photo
        photo, tile, resize = opened.photo, finder.tile, self._context.model.spec.resizing
        scale, beside = needed_scale(photo.size, tile, resize), 0
        if tile and max(photo.size) > tile:  # The decoded image is held while its tiles run.
            width, height = view_canvas(photo.size, tile, resize)
            activations = max(self._forecast.ram_parts.get("activations", 0), 0)
            beside = activations * width * height // self._forecast.workload.pixels
        self.check_room(photo, max(photo.decoding_bytes(scale), photo.held_bytes(scale) + beside))
        return finder.find(photo)


def _spare_ram(place: Workplace) -> int:
    """The bytes that working ahead may use. This leaves more headroom than `has_room` does."""
    return int(PLANNED_SHARE * place.ram.bytes) - place.watch.sample()


def _open(image: Input) -> _Opened:
    if isinstance(image.content, UnreadableImageError):
        return _Opened(image, None, image.content)
    try:
        return _Opened(image, Photo.of(image.content))
    except Exception as error:  # `_find` raises the error when this image's turn comes.
        return _Opened(image, None, error)


class _TooLargeError(DoesNotFitError):
    """One image does not fit. Prediction continues with the others."""
