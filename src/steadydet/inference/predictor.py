"""A model that is built, probed and ready for images. This is where predicting needs torch."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from steadydet.config.options import PredictOptions
from steadydet.core.errors import DoesNotFitError
from steadydet.core.geometry.instances import Detections
from steadydet.core.geometry.paste import SoftDetections
from steadydet.core.sizes import MIB, format_bytes
from steadydet.data.pixels.decode import UnreadableImageError
from steadydet.data.pixels.image_inputs import Input, Inputs
from steadydet.data.pixels.photo import Photo
from steadydet.engine.planner import Planner
from steadydet.inference.detecting import Finder, Found, needed_scale, tile_size
from steadydet.inference.evaluation import Means
from steadydet.inference.overlap import Steps, overlapped
from steadydet.inference.stored_model import find_model
from steadydet.memory.budget import Budget
from steadydet.models.build import build
from steadydet.report.events import Events
from steadydet.run_folder.recipe import stored_recipe
from steadydet.runtime.forecast import PLANNED_SHARE, Forecast, sufficient_budget, worst_workload
from steadydet.runtime.governor import Governor, Phase
from steadydet.runtime.ranks import Ranks
from steadydet.runtime.stop import StopRequest
from steadydet.runtime.unreadable import UnreadableImages
from steadydet.runtime.workplace import Workplace, open_workplace

_FILLED_SHARE = 0.96  # Under the governor's mark for pressure.


class Outcome(NamedTuple):
    image: Input
    photo: Photo | None
    found: Detections
    error: UnreadableImageError | DoesNotFitError | None = None
    capped: bool = False
    notes: tuple[str, ...] = ()  # For the caller to show, so that they come in the images' order.
    picture: str | None = None


class Painter(Protocol):
    def peak_bytes(self, photo: Photo) -> int: ...

    def paint(self, outcome: Outcome) -> Outcome:
        """Called in order, perhaps on another thread, for each image that has a result."""


class _Opened(NamedTuple):
    """An image is opened once: at a second try, Pillow can pass a damaged one as whole."""

    image: Input
    photo: Photo | None
    error: Exception | None = None


class Predictor:
    def __init__(self, source: str, options: PredictOptions, ram: Budget, events: Events) -> None:
        with open_workplace(options, ram, Ranks(), events) as place:
            weights, spec = find_model(source, options, events)
            self.spec, self.path, self.recipe = spec, weights.path, stored_recipe(weights.path)
            planner = Planner(place, spec, worst_workload(spec.resizing), copies=0)
            self._model = planner.build(lambda: place.device.hold(build(spec, weights, 0, events)))
            weights.tensors.clear()  # An old-style file is held in RAM, not mapped.
            in_process = options.model_copy(update={"workers": 0})
            self._forecast = planner.for_evaluation(self._model, in_process, batched=True)
            if self._forecast.pace.eval_batch > 1:  # The caller may never send a batch.
                place.device.release()
            chosen = {"device": place.device.name, "precision": place.device.precision}
            self.options = options.model_copy(update=chosen)
            self.peak_ram_bytes = place.watch.peak

    @contextmanager
    def working(self, ram: Budget, events: Events, stop: StopRequest) -> Iterator["Shift"]:
        """Between two of these, nothing watches memory or caps the GPU."""
        with (
            open_workplace(self.options, ram, Ranks(), events, reopened=True) as place,
            closing(Governor(self._model, place, self._forecast)) as governor,
        ):
            means = Means(self._model, governor, UnreadableImages(events), stop)
            try:
                yield Shift(means, place, self._forecast, events)
            finally:
                self.peak_ram_bytes = max(self.peak_ram_bytes, place.watch.peak)


@dataclass(frozen=True)
class Shift:
    _means: Means
    _place: Workplace
    _forecast: Forecast
    _events: Events

    def outcomes(
        self,
        inputs: Inputs,
        options: PredictOptions,
        progress: Callable[[str], None],
        begin: Callable[[Input], None] = lambda image: None,
        painter: Painter | None = None,
    ) -> Generator[Outcome, None, None]:
        """In order. An image that is damaged or too large ends nothing: its outcome says so.

        Only a list is read ahead. Another iterable may reuse a buffer, or wait for a result.
        """
        finder = Finder(self._means, options.tile, options.threshold, progress)

        def paste(opened: _Opened, found: Found) -> Outcome:
            image, pasted = opened.image, finder.objects(found).pasted()
            note = f"{image.name} has several frames; only the first is used."
            notes = (note,) if found.has_more_frames else ()
            return Outcome(image, opened.photo, pasted, None, found.capped, notes)

        def paint(outcome: Outcome) -> Outcome:
            return painter.paint(outcome) if painter else outcome

        def alone(opened: _Opened) -> Outcome:
            begin(opened.image)
            try:
                outcome = paste(opened, self._find(finder, opened))
            except (UnreadableImageError, _TooLargeError) as error:
                image, photo, _ = opened
                nothing = SoftDetections.nothing(photo.size if photo else (0, 0))
                pasted = nothing.pasted(masks=self._means.model.spec.masks)
                return Outcome(image, photo, pasted, error.with_traceback(None))
            self._means.governor.review(Phase.EVALUATION)
            return paint(outcome)

        images = map(_open, inputs)
        if inputs.total in (None, 1):
            yield from map(alone, images)
            return
        steps = Steps(
            photo=lambda opened: opened.photo,
            alone=alone,
            finish=lambda opened, found: paint(paste(opened, found)),
            finishing_bytes=lambda photo: painter.peak_bytes(photo) if painter else 0,
            begin=lambda opened: begin(opened.image),
        )
        yield from overlapped(images, steps, finder, self._spare_ram)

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

    def _spare_ram(self) -> int:
        """For working ahead. It leaves more headroom than a single image must."""
        return int(PLANNED_SHARE * self._place.ram.bytes) - self._place.watch.sample()

    def _find(self, finder: Finder, opened: _Opened) -> Found:
        if opened.error:
            raise opened.error
        assert opened.photo
        self._check_room_to_detect(opened.photo, finder.tile)
        return finder.find(opened.photo, self._spare_ram)

    def _check_room_to_detect(self, photo: Photo, tile: int | None) -> None:
        resize, forecast = self._means.model.spec.resizing, self._forecast
        scale, part = needed_scale(photo.size, tile, resize), tile_size(photo.size, tile)
        beside = 0
        if part != photo.size:  # Only tiles run while the image is held.
            width, height = resize.canvas([resize.fitted(*part)])
            activations = max(forecast.ram_parts.get("activations", 0), 0)
            beside = activations * width * height // forecast.workload.pixels
        self.check_room(photo, max(photo.decoding_bytes(scale), photo.held_bytes(scale) + beside))


def _open(image: Input) -> _Opened:
    try:
        return _Opened(image, Photo.of(image.content))
    except Exception as error:  # It is raised in this image's turn.
        return _Opened(image, None, error)


class _TooLargeError(DoesNotFitError):
    """The fault is one image's, so the others can go on."""
