"""What is known about a trained model before torch is imported, for the first budget check."""

from pathlib import Path

from steadydet.config.options import ModelOptions
from steadydet.families.names import parse_name
from steadydet.models.spec import ModelSpec, stored_spec
from steadydet.run_folder.folder import local_weights


def checkpoint_spec(model: str) -> ModelSpec | None:
    """None unless `model` is a run folder or a checkpoint that steadydet wrote."""
    weights = local_weights(Path(model).expanduser())
    return stored_spec(weights) if weights else None


def assumed_spec(
    stored: ModelSpec | None, options: ModelOptions, otherwise: str = "mask-rcnn-r101"
) -> ModelSpec:
    """The model to budget for. Only torch can identify other weights, so `otherwise` stands in."""
    spec = stored or ModelSpec(name=otherwise, classes=[], size=parse_name(otherwise).default_size)
    return spec.changed(**options.spec_changes(spec.score_threshold))
