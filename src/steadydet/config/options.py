"""The options of the commands other than `train`, whose options are a whole `Config`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar, get_args

from pydantic import NonNegativeFloat

from steadydet.config.dotted import flatten, parse_assignments, validate
from steadydet.config.model_settings import heeded_settings
from steadydet.config.schema import (
    Config,
    DetrConfig,
    OneStageConfig,
    RcnnConfig,
    Resources,
    Section,
)
from steadydet.config.value_types import (
    Amount,
    BatchAxis,
    MaxDets,
    OneOrMany,
    Protocol,
    Size,
    TestedMetric,
    Text,
    Threshold,
    Tile,
)
from steadydet.core.errors import InputError
from steadydet.core.geometry.resize import Mode
from steadydet.families.family import HeadKind, ModelName

Options = TypeVar("Options", bound=Section)
Settings = Mapping[str, Any] | Sequence[str] | None  # What `--set` and `set=` take.
_CHANGEABLE_AFTER_TRAINING = {
    "rcnn": ("score_threshold", "nms_iou", "proposals", "rpn_nms_iou"),
    "one_stage": ("score_threshold", "nms_iou", "candidates"),
}


class ModelOptions(Resources):
    """The settings of a trained model that `eval`, `predict` and `export` can change."""

    labels: Text | None = None  # The label map of a TensorFlow model.
    pipeline_config: Text | None = None  # Its config, in place of the one near its weights.
    size: Size | None = None
    max_dets: MaxDets | None = None  # The limit applies to an image, or to each tile.
    resize: Mode | None = None
    rcnn: RcnnConfig = RcnnConfig()
    one_stage: OneStageConfig = OneStageConfig()
    detr: DetrConfig = DetrConfig()  # Any may be given, since a .pth file does not store them.

    def head_settings(self) -> dict[str, Any]:
        """Raises InputError for a setting that only training can choose."""
        settings = self.detr.model_dump(exclude_none=True)
        for section, changeable in _CHANGEABLE_AFTER_TRAINING.items():
            settings |= (given := getattr(self, section).model_dump(exclude_none=True))
            if fixed := given.keys() - changeable:
                raise InputError(
                    f"{section}.{min(fixed)} is fixed by training. Of {section}'s settings, a "
                    f"trained model can change: {', '.join(changeable)}."
                )
        return settings

    def spec_changes(self, stored_threshold: float) -> dict[str, Any]:
        changes = self.model_dump(include={"size", "resize", "tile", "max_dets"}, exclude_none=True)
        return changes | {"score_threshold": self.lowest_score(stored_threshold)}

    def lowest_score(self, stored_threshold: float) -> float:
        return stored_threshold


class EvalOptions(ModelOptions):
    tile: Tile | None = None
    subset: Amount | None = None
    interval: bool = False
    split: str | None = None
    # The rest default to the run's settings. Only --watch uses the pause.
    eval_pause: NonNegativeFloat | None = None
    protocol: Protocol | None = None
    crowds_are_objects: bool | None = None
    keep_class: OneOrMany[str] | None = None
    rename_class: OneOrMany[str] | None = None


class PredictOptions(ModelOptions):
    threshold: Threshold = 0.5
    tile: Tile | None = None

    def lowest_score(self, stored_threshold: float) -> float:
        if self.threshold == "best":  # An evaluation saw no lower scores to choose from.
            return stored_threshold
        return min(stored_threshold, self.threshold)


class ExportOptions(ModelOptions):
    threshold: Threshold | None = None
    batch: BatchAxis | None = None
    half: bool = False
    int8: bool = False
    nms: bool = True
    runtime: Literal["onnxruntime", "tensorrt"] = "onnxruntime"
    keep_class: OneOrMany[str] | None = None
    rename_class: OneOrMany[str] | None = None

    def lowest_score(self, stored_threshold: float) -> float:
        return self.threshold if isinstance(self.threshold, float) else stored_threshold


class CompareOptions(Resources):
    max_dets: MaxDets | None = None
    iou_type: Literal["bbox", "segm"] | None = None
    protocol: Protocol | None = None
    metric: TestedMetric | None = None
    crowds_are_objects: bool | None = None
    keep_class: OneOrMany[str] | None = None
    rename_class: OneOrMany[str] | None = None


class ScoreOptions(Section):
    iou_type: Literal["bbox", "segm"] | None = None
    max_dets: MaxDets = 100
    protocol: Protocol = "coco"


def read_options(
    schema: type[Options], given: Mapping[str, Any], settings: Settings = None
) -> Options:
    return validate(schema, overrides(given, settings))


def overrides(options: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """Merge keyword options and `--set` settings into one dict with dotted keys."""
    if not isinstance(settings, Mapping):
        settings = parse_assignments([settings] if isinstance(settings, str) else settings or ())
    given = {key: value for key, value in flatten(options) if value is not None}
    nested = dict(flatten(settings))
    if twice := given.keys() & nested.keys():
        raise InputError(f"{min(twice)} is given both as an option and with --set. Keep one.")
    return given | nested


def refuse_foreign_settings(config: Config | ModelOptions, name: ModelName) -> None:
    heeded = heeded_settings(name)
    for section in sorted({*get_args(HeadKind)} & type(config).model_fields.keys()):
        for key in getattr(config, section).model_dump(exclude_none=True):
            if f"{section}.{key}" not in heeded:
                twin = f"{name.family.section}.{key}"
                fix = f"Set {twin} instead." if twin in heeded else "Remove it."
                raise InputError(f"{name.text} has no setting {section}.{key}. {fix}")
    if not (name.family.pads or name.is_tensorflows) and config.resize == "fit":
        raise InputError(f"{name.text} needs images of one shape. Use resize=stretch.")
