"""The first budget check, which runs before torch is imported."""

from pathlib import Path

from steadydet.config.options import ModelOptions
from steadydet.core.tensorflow.saved import is_saved_by_tensorflow
from steadydet.families.family import ModelName
from steadydet.families.names import parse_name
from steadydet.memory.budget import Budget
from steadydet.models.spec import ModelSpec, stored_spec
from steadydet.models.tensorflow.description import configured_spec
from steadydet.run_folder.folder import local_weights
from steadydet.runtime import forecast
from steadydet.runtime.pace import Pace

_UNKNOWN_MODEL = parse_name("mask-rcnn-r101")


def refuse_before_torch(ram: Budget, parts: dict[str, int]) -> None:
    """Refuse only if the libraries alone would pass the budget. The rest is measured later."""
    if parts["runtime"] > forecast.PLANNED_SHARE * ram.bytes:
        raise forecast.too_little_ram(ram, parts, None)


def early_parts(name: ModelName, workload: forecast.Workload, copies: int) -> dict[str, int]:
    """The estimated RAM of training or running a model, one image at a time."""
    parts = {"runtime": forecast.runtime_bytes(name)} | forecast.rough_parts(name, workload, copies)
    return parts | {"loader": workload.loader_bytes(Pace(1, 0, 0))}


def checkpoint_spec(model: str, pipeline_config: str | None = None) -> ModelSpec | None:
    """None unless `model` is a run folder or a checkpoint that steadydet or TensorFlow wrote."""
    weights = local_weights(Path(model).expanduser())
    if weights and is_saved_by_tensorflow(weights):
        return configured_spec(weights, pipeline_config)
    return stored_spec(weights) if weights else None


def assumed_spec(stored: ModelSpec | None, options: ModelOptions) -> ModelSpec:
    """The model to budget for. Foreign weights cannot be identified without torch: assume large."""
    unknown = {"name": _UNKNOWN_MODEL.text, "classes": [], "size": _UNKNOWN_MODEL.default_size}
    spec = stored or ModelSpec.model_validate(unknown)
    return spec.changed(**options.spec_changes(spec.score_threshold))
