"""A trained model for use from Python. torch is imported only once `load` is called."""

import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadydet.config.options import PredictOptions, Settings, read_options
from steadydet.core.classes import Id
from steadydet.core.errors import DoesNotFitError, InputError
from steadydet.core.reporter import SILENT
from steadydet.data.pixels.image_inputs import Images, Input, Inputs, OneImage
from steadydet.formats.discovery.layout import PathLike
from steadydet.inference.detections import Detections, published
from steadydet.inference.early_check import (
    assumed_spec,
    checkpoint_spec,
    early_parts,
    refuse_before_torch,
)
from steadydet.memory.allocator import use_huge_pages
from steadydet.memory.budget import Budget, ram_budget
from steadydet.report.events import Events
from steadydet.report.prediction_files import holds_pictures
from steadydet.runtime.forecast import worst_workload
from steadydet.runtime.stop import StopRequest

if TYPE_CHECKING:
    from steadydet.inference.predictor import Predictor


class Model:
    """A trained model that is ready to predict. `steadydet.load` makes one."""

    def __init__(self, predictor: "Predictor", quiet: bool) -> None:
        self._predictor, self._spec, self._quiet = predictor, predictor.spec, quiet

    def __repr__(self) -> str:
        return f"<steadydet.Model {self.name}, {len(self._spec.classes)} classes, on {self.device}>"

    @property
    def name(self) -> str:
        """The model's name, such as "mask-rcnn-r18"."""
        return self._spec.name

    @property
    def device(self) -> str:
        """The device that it runs on."""
        return self._predictor.options.device

    @property
    def classes(self) -> dict[Id, str]:
        """The class names, keyed by their ids: the training data's, or an earlier model's."""
        return {category.id: str(category) for category in self._spec.classes}

    @property
    def preprocessing(self) -> dict[str, Any]:
        """How images are resized and normalised. `mean` and `std` are for RGB from 0 to 1."""
        spec = self._spec
        return {"size": spec.size, "resize": spec.resizing.mode, "mean": spec.mean, "std": spec.std}

    @property
    def config(self) -> dict[str, Any] | None:
        """The training settings, as `--set` names them, or None if the weights file has none."""
        return self._predictor.recipe

    def predict(
        self, image: OneImage, *, threshold: float | str | None = None, tile: int | None = None
    ) -> Detections:
        """The objects in one file, PIL image, or uint8 array of shape (height, width, 3) in RGB.

        Raises InputError if the image cannot be read, and DoesNotFitError if it is too large.
        """
        inputs = Inputs(image, SILENT, holds_pictures)
        if inputs.total != 1:
            raise InputError("Model.predict takes one image. For several, use Model.stream.")
        (detections,) = self._results(inputs, self._options(threshold, tile), strict=True)
        return detections

    def stream(
        self, images: Images, *, threshold: float | str | None = None, tile: int | None = None
    ) -> Iterator[Detections]:
        """One result for each image, in order. Folders, patterns, videos and generators work too.

        An image that cannot be read, or is too large, gives an empty result with `error` set.
        On a GPU, lists, folders and patterns are read ahead. A generator never is.
        """
        inputs = Inputs(images, Events(quiet=self._quiet), holds_pictures)
        return self._results(inputs, self._options(threshold, tile), strict=False)

    def _options(self, threshold: float | str | None, tile: int | None) -> PredictOptions:
        given = {"threshold": threshold, "tile": tile}
        options = read_options(
            PredictOptions,
            self._predictor.options.model_dump()
            | {k: v for k, v in given.items() if v is not None},
        )
        if options.threshold != "best" and options.threshold < self._spec.score_threshold:
            raise InputError(
                f"As it was loaded, this model drops scores under {self._spec.score_threshold}. "
                f"Use steadydet.load(..., threshold={options.threshold})."
            )
        return options

    def _results(
        self, inputs: Inputs, options: PredictOptions, *, strict: bool
    ) -> Iterator[Detections]:
        ram, told_of_cap = ram_budget(options.ram, SILENT), False
        with (
            Events(quiet=self._quiet) as events,
            self._predictor.working(ram, events, StopRequest()) as session,
            closing(session.outcomes(inputs, options, events.progress)) as outcomes,
        ):
            for image, photo, detections, error, capped, notes, *_ in outcomes:
                if error and strict:
                    raise _refusal(image, error)
                for note in notes:
                    events.line(note)
                if capped and not told_of_cap:
                    told_of_cap = True
                    events.line(
                        f"{image.name} reached the limit of {self._spec.max_dets:,} detections. "
                        "steadydet.load(..., max_dets=N) raises it."
                    )
                events.terminal.clear()
                size = photo.size if photo else (0, 0)
                yield published(
                    image, size, detections, self._spec.classes, str(error) if error else None
                )


def load(
    model: PathLike,
    *,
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
) -> Model:
    """Load a run folder's best checkpoint, a checkpoint, a weights file or a hub model.

    A local model needs neither its data nor the network. The options are those of `predict`.
    The model uses torch's threads and the allocator as your program has set them.
    """
    given: dict[str, Any] = {"threshold": threshold, "tile": tile, "size": size, "ram": ram}
    given |= {"max_dets": max_dets, "vram": vram, "device": device, "precision": precision}
    options = read_options(PredictOptions, given | {"labels": labels}, set)
    with Events(quiet=quiet) as events:
        budget = ram_budget(options.ram, events)
        prepare_for_torch(os.fspath(model), options, budget)
        from steadydet.inference.predictor import Predictor

        return Model(Predictor(os.fspath(model), options, budget, events), quiet)


def _refusal(image: Input, error: Exception) -> Exception:
    if isinstance(error, DoesNotFitError):
        return DoesNotFitError(f"{image.name} does not fit: {error}.", error.facts)
    fix = " Give a whole JPEG, PNG, TIFF or WebP file." * isinstance(image.content, Path)
    return InputError(f"Cannot read {image.name}: {error}.{fix}")


def prepare_for_torch(model: str, options: PredictOptions, ram: Budget) -> None:
    """Raises DoesNotFitError if importing torch would pass the budget."""
    spec = assumed_spec(checkpoint_spec(model, options.pipeline_config), options)
    refuse_before_torch(ram, early_parts(spec.parsed_name, worst_workload(spec.resizing), copies=0))
    use_huge_pages()
