"""What predicting is asked to do, checked before torch is imported."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from steadydet.api import arguments
from steadydet.config.load import validate
from steadydet.config.schema import DetrConfig, Resources
from steadydet.config.value_types import MaxDets, Share, Side, Size
from steadydet.core.geometry.resize import Mode, Resize
from steadydet.families.names import parse_name
from steadydet.inference.eval_request import own_spec
from steadydet.memory.allocator import make_allocation_predictable
from steadydet.memory.budget import Budget
from steadydet.models.spec import ModelSpec
from steadydet.report.events import Events
from steadydet.runtime.forecast import Workload, refuse_unless_torch_fits

if TYPE_CHECKING:
    from steadydet.inference.predictor import Predictor


class ModelOptions(Resources):
    size: Size | None = None
    max_dets: MaxDets | None = None  # In an image, or in each tile.
    resize: Mode | None = None
    detr: DetrConfig = DetrConfig()  # For what a .pth file does not say.

    def applied(self, spec: ModelSpec) -> ModelSpec:
        return spec.changed(
            **self.model_dump(include={"size", "resize", "max_dets"}, exclude_none=True)
        )


class PredictOptions(ModelOptions):
    threshold: Share = 0.5
    tile: Side | None = None

    def applied(self, spec: ModelSpec) -> ModelSpec:
        least = min(spec.score_threshold, self.threshold)
        return super().applied(spec).changed(score_threshold=least)


def predict_options(
    given: Mapping[str, Any], settings: arguments.Settings = None
) -> PredictOptions:
    return validate(PredictOptions, arguments.overrides(given, settings))


def worst_workload(resize: Resize) -> Workload:
    """Images come as a stream, so the plan is for the largest shape that any can take."""
    canvas = resize.canvas([resize.fitted(*resize.size[::-1])])
    pixels = canvas[0] * canvas[1]
    return Workload(canvas, 0, 3 * pixels, 8 * pixels, 1, 0, canvas)


def open_predictor(model: str, options: PredictOptions, ram: Budget, events: Events) -> "Predictor":
    spec = own_spec(model)  # Other weights need torch to say what they are; assume large ones.
    name = spec.parsed_name if spec else parse_name("mask-rcnn-r101")
    size = options.size or (spec.size if spec else name.default_size)
    resize = name.resizing(size, options.resize or (spec.resize if spec else None))
    refuse_unless_torch_fits(ram, name, worst_workload(resize), copies=0)
    make_allocation_predictable()
    from steadydet.inference.predictor import Predictor

    return Predictor(model, options, ram, events)
