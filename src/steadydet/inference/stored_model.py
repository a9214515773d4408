"""The model in a weights file, changed as the options of a command ask."""

from pathlib import Path

from steadydet.config.options import ModelOptions, refuse_foreign_settings
from steadydet.core.errors import InputError
from steadydet.core.reporter import Reporter
from steadydet.core.tensorflow.saved import is_saved_by_tensorflow
from steadydet.core.urls import escaped
from steadydet.families.names import published_model
from steadydet.models.build import spec_of
from steadydet.models.spec import ModelSpec
from steadydet.models.tensorflow.carrying import read_tensorflow
from steadydet.models.weights.files import (
    Weights,
    coco_file,
    read_weights,
    web_weights,
    with_stated_labels,
)
from steadydet.models.weights.hub import DownloadError, hub_file, is_hub_name
from steadydet.run_folder.folder import local_weights
from steadydet.run_folder.integrity import refuse_damaged_weights


def find_weights(
    source: str,
    reporter: Reporter,
    labels: str | None = None,
    wanted: ModelSpec | None = None,
    pipeline_config: str | None = None,
) -> Weights:
    """A run folder, a checkpoint, a file, a web address, a hub name or a published model.

    The last three arguments are for TensorFlow's files; see `read_tensorflow`.
    """
    if source.startswith(("https://", "http://")):
        return web_weights(escaped(source), reporter)
    path = local_weights(Path(source).expanduser())
    if path is None and not is_hub_name(source):
        return read_weights(coco_file(published_model(source), reporter))
    if path and is_saved_by_tensorflow(path):
        return read_tensorflow(path, reporter, labels, wanted, pipeline_config)
    if path:
        refuse_damaged_weights(path)
    try:
        return read_weights(path or hub_file(source, reporter))
    except DownloadError as error:
        raise InputError(
            f"{source} is not a path here, so it was taken for a hub name. {error}"
        ) from error


def find_model(source: str, options: ModelOptions, reporter: Reporter) -> tuple[Weights, ModelSpec]:
    weights = find_labelled_weights(source, options, reporter)
    if options.labels and not is_saved_by_tensorflow(weights.path):
        reporter.note(f"--labels has no effect: only TensorFlow's models need it, not {source}.")
    return weights, with_options(spec_of(weights), options, reporter)


def find_labelled_weights(source: str, options: ModelOptions, reporter: Reporter) -> Weights:
    settings = options.detr.model_dump(exclude_none=True)
    weights = find_weights(source, reporter, options.labels, None, options.pipeline_config)
    return with_stated_labels(weights, settings, reporter)


def with_options(stored: ModelSpec, options: ModelOptions, reporter: Reporter) -> ModelSpec:
    refuse_foreign_settings(options, stored.parsed_name)
    if stored.classes[0].name is None:
        reporter.note("These weights name no classes, so their labels are taken for category ids.")
    spec = stored.changed(**options.head_settings())
    return spec.changed(**options.spec_changes(spec.score_threshold))
