"""The `predict` verb: images or videos in, a folder of results out."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadydet.api.data_arguments import optional_path
from steadydet.api.load import prepare_for_torch
from steadydet.api.prelabels import Prelabels
from steadydet.config.options import PredictOptions, Settings, read_options
from steadydet.core.errors import DoesNotFitError, InputError, SteadydetError, plural
from steadydet.core.files import unwritable_folder
from steadydet.data.pixels.image_inputs import Images, Input, Inputs
from steadydet.formats.discovery.layout import PathLike
from steadydet.inference.painter import FilePainter
from steadydet.inference.tracking import Tracker
from steadydet.memory.budget import ram_budget
from steadydet.report.events import Events
from steadydet.report.prediction_files import IMAGES, PredictionFiles, choose_folder, holds_pictures
from steadydet.report.text import duration
from steadydet.runtime.ranks import Ranks
from steadydet.runtime.stop import StopRequest

if TYPE_CHECKING:
    from steadydet.inference.predictor import Outcome, PredictionSession, Predictor


def predict(
    model: PathLike,
    images: Images,
    *,
    out: PathLike | None = None,
    to: str | None = None,
    overwrite: bool = False,
    pictures: bool = True,
    track: bool = False,
    threshold: float | str | None = None,
    tile: int | None = None,
    size: int | str | tuple[int, int] | None = None,
    max_dets: int | None = None,
    labels: PathLike | None = None,
    ram: int | str | None = None,
    vram: int | str | None = None,
    device: str | None = None,
    precision: str | None = None,
    set: Settings = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Find objects in files, folders, patterns, arrays or videos, and save them in `out`.

    To get the detections themselves, use `steadydet.load`. On Ctrl-C or an error, the results
    so far are saved. With `to`, one of `convert`'s formats, `out` becomes a data set to correct.
    `track` gives each object of a video an id that it keeps from frame to frame.
    """
    Ranks.from_environment().refuse_several("predict")
    given: dict[str, Any] = {"threshold": threshold, "tile": tile, "size": size, "ram": ram}
    given |= {"max_dets": max_dets, "vram": vram, "device": device, "precision": precision}
    options = read_options(PredictOptions, given | {"labels": labels}, set)
    with Events(quiet=quiet) as events:
        inputs = Inputs(images, events, holds_pictures, "--to takes only images" if to else None)
        if inputs.total == 0:
            raise InputError("No images were given. Name an image, a folder or a pattern.")
        if track and not inputs.videos:
            raise InputError("--track follows objects through a video. Name one, or leave it out.")
        tracker = Tracker() if track else None
        run = partial(_predict_into, os.fspath(model), inputs, options, tracker, events)
        if to:
            prelabels = Prelabels(to, optional_path(out), overwrite, inputs)
            return prelabels.write(partial(run, pictures=False), events)
        choose = partial(choose_folder, optional_path(out), overwrite, inputs.paths)
        choose()  # Refuse before the slow load.
        return run(choose, pictures=pictures)


def _predict_into(
    model: str,
    inputs: Inputs,
    options: PredictOptions,
    tracker: Tracker | None,
    events: Events,
    get_folder: Callable[[], Path],
    *,
    pictures: bool,
) -> dict[str, Any]:
    budget = ram_budget(options.ram, events)
    prepare_for_torch(model, options, budget)
    from steadydet.inference.predictor import Predictor
    from steadydet.runtime.workplace import tuned_process

    with tuned_process(Ranks()):
        predictor, folder = Predictor(model, options, budget, events), get_folder()
        count = "" if inputs.total is None else f" on {plural(inputs.total, 'image')}"
        events.note(f"Running {predictor.spec.name} ({predictor.path}){count}, into {folder}.")
        classes, masks = predictor.spec.classes, predictor.spec.masks
        files = PredictionFiles(folder, classes, masks, bool(inputs.videos), bool(tracker))
        job = _Job(predictor, files, events, pictures, tracker)
        try:
            with (
                StopRequest() as stop,
                predictor.working(budget, events, stop) as session,
                files.writing(),
            ):
                ending = job.run(inputs, session)
            ending = ending or job.shortfall(str(folder / IMAGES))
            status = "interrupted" if isinstance(ending, KeyboardInterrupt) else "failed"
            summary = job.summary(status if ending else "completed", str(folder))
            files.summarise(summary)
        except OSError as error:
            raise unwritable_folder(folder, error) from error
        job.report_limits()
        if ending:
            events.note(f"{folder} has the results of {plural(summary['images'], 'image')}.")
            raise ending
        return summary


class _Job:
    """Runs the model over the inputs, saves each outcome, and counts them for the summary."""

    def __init__(
        self,
        predictor: Predictor,
        files: PredictionFiles,
        events: Events,
        pictures: bool,
        tracker: Tracker | None,
    ) -> None:
        self._predictor, self._files, self._events = predictor, files, events
        self._options, self._pictures, self._tracker = predictor.options, pictures, tracker
        self._names = list(map(str, predictor.spec.classes))
        self._by_label: Counter[int] = Counter()
        self._done = self._empty = self._capped = self._unreadable = self._too_large = 0
        self._largest: DoesNotFitError | None = None
        self._position = ""  # Such as "image 3/20", for the live line.
        self._frames, self._video_start = 0, 0.0
        self._last_notes: tuple[str, ...] = ()

    def run(self, inputs: Inputs, session: PredictionSession) -> BaseException | None:
        """Returns the error that ended the run early, so the caller can finish the files first."""
        start = time.perf_counter()

        def begin(image: Input) -> None:
            noun, done, total, since = "image", image.number - 1, inputs.total, start
            if frame := image.frame:
                if frame.number == 0:
                    self._video_start = time.perf_counter()
                    self._files.end_video()
                noun, done, total, since = "frame", frame.number, frame.total, self._video_start
            self._position = f"{noun} {done + 1:,}" + (f"/{total:,}" if total else "")
            if total and done:
                left = (time.perf_counter() - since) / done * max(total - done, 0)
                self._events.progress(f"{self._position}  {duration(left)} left")
            elif done:
                self._events.progress(self._position)

        painter = FilePainter(session, self._files, self._names, bool(self._options.tile))
        draws_late = self._pictures and bool(self._tracker)  # The captions show the track ids.
        at_once = painter if self._pictures and not draws_late else None
        outcomes = session.outcomes(inputs, self._options, self._progress, begin, at_once)
        ending: BaseException | None = None
        try:
            with closing(outcomes):
                for outcome in map(self._tracked, outcomes):
                    is_drawn_now = draws_late and not outcome.error
                    self._record(painter.paint(outcome) if is_drawn_now else outcome)
        except (Exception, KeyboardInterrupt) as error:  # Also from a user's generator of images.
            if self._files.is_torn:
                raise
            ending = error
        try:
            self._files.end_video()
        except SteadydetError as error:
            ending = ending or error
        return ending

    def shortfall(self, listing: str) -> SteadydetError | None:
        """The error to end with if an image was too large, or if none could be read."""
        if self._largest:
            return DoesNotFitError(
                f"Not enough RAM for {plural(self._too_large, 'image')}, named in {listing}. "
                f"Of the largest, {self._largest}.",
                self._largest.facts,
            )
        if not self._done:
            return InputError(
                "No image could be read. Give whole JPEG, PNG, TIFF, WebP or MP4 files."
            )
        return None

    def summary(self, status: str, out: str) -> dict[str, Any]:
        classes = self._predictor.spec.classes
        return {
            "status": status,
            "out": out,
            "model": self._predictor.spec.name,
            "images": self._done,
            "detections": self._by_label.total(),
            "per_class": [
                {"id": classes[label].id, "name": self._names[label], "detections": count}
                for label, count in self._by_label.most_common()
            ],
            "images_without_detections": self._empty,
            "unreadable_images": self._unreadable,
            "frames": self._frames,
            "pictures": self._pictures,
            "videos": self._files.videos,
            "threshold": self._options.threshold,
            "tile": self._options.tile,
            "peak_ram_bytes": self._predictor.peak_ram_bytes,
        }

    def report_limits(self) -> None:
        if self._capped:
            where = " in a tile" * bool(self._options.tile)
            self._events.line(
                f"{plural(self._capped, 'image')} reached the limit of "
                f"{self._predictor.spec.max_dets:,} detections{where}. --max-dets raises it."
            )
        if self._files.renamed:
            self._events.line(
                f"Some images share a name, so the image's id was added to the name of "
                f"{plural(self._files.renamed, 'picture')}. {IMAGES} says which is which."
            )

    def _progress(self, detail: str) -> None:
        self._events.progress(f"{self._position}  {detail}")

    def _tracked(self, outcome: Outcome) -> Outcome:
        if self._tracker and (frame := outcome.image.frame):
            return outcome._replace(track_ids=self._tracker.track_ids(frame, outcome.detections))
        return outcome

    def _record(self, outcome: Outcome) -> None:
        image, photo, detections, error, capped, notes, picture, track_ids = outcome
        if not image.frame or notes != self._last_notes:  # Each frame would say the same.
            for note in notes:
                self._events.line(note)
        self._last_notes = notes
        facts: dict[str, Any] = {"width": photo.size[0], "height": photo.size[1]} if photo else {}
        if image.frame:
            facts |= {"frame": image.frame.number, "time": round(image.frame.seconds, 4)}
            self._frames += not error
        if error:
            facts["error"] = str(error)
            if isinstance(error, DoesNotFitError):
                self._too_large += 1
                both = (self._largest or error, error)
                self._largest = max(both, key=lambda refusal: refusal.facts["ram_bytes"])
            else:
                self._unreadable += 1
        else:
            if picture:
                facts["picture"] = picture
            self._done, self._capped = self._done + 1, self._capped + capped
            self._empty += not len(detections)
            self._by_label.update(detections.labels.tolist())
        self._files.add(image.number, image.name, detections, facts, track_ids)
