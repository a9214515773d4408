"""The model in a weights file, as `predict`, `load` and `export` are asked to run it."""

from steadydet.config.model_settings import refuse_foreign_settings
from steadydet.config.schema import EvalOptions
from steadydet.core.problems import Say
from steadydet.inference.predict_request import ModelOptions
from steadydet.models.build import model_settings, spec_of
from steadydet.models.detr.start import with_stated_labels
from steadydet.models.spec import ModelSpec
from steadydet.models.weights.files import Weights
from steadydet.training.startup import find_weights


def find_model(source: str, options: ModelOptions, say: Say) -> tuple[Weights, ModelSpec]:
    settings = options.detr.model_dump(exclude_none=True)
    weights = with_stated_labels(find_weights(source, say), settings, say)
    stored, as_for_eval = spec_of(weights), EvalOptions(resize=options.resize, detr=options.detr)
    refuse_foreign_settings(as_for_eval, stored.parsed_name)
    if stored.classes[0].name is None:
        say("These weights name no classes, so their labels are taken for category ids.")
    return weights, options.applied(stored).changed(**model_settings(settings))
