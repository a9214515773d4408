"""Learn which model a TensorFlow file holds, from its config and its shapes. Imports no torch."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadydet.config.load import load_tensorflow_model
from steadydet.core.classes import MAX_CLASSES, Category
from steadydet.core.coco_classes import COCO_CLASSES
from steadydet.core.errors import InputError, listing, plural
from steadydet.core.reporter import Reporter
from steadydet.core.tensorflow.graph import clips_before_suppression
from steadydet.core.tensorflow.saved import folders_near, graphs_of
from steadydet.core.tensorflow.variables import Variables
from steadydet.families.names import parse_name
from steadydet.formats.class_lists import read_class_list
from steadydet.models.spec import ModelSpec

Shapes = Mapping[str, tuple[int, ...]]
_COCO_SLOTS = 90
_LARGEST_LABEL_MAP = 1 << 20  # graph.pbtxt lies in the same folders, and is far larger.


def _config_of(file: Path, named: str | None) -> Path:
    if named:
        return Path(named).expanduser()
    for folder in folders_near(file):
        if os.path.isfile(usual := folder / "pipeline.config"):
            return usual
        if len(others := sorted(filter(os.path.isfile, folder.glob("?*.config")))) > 1:
            raise InputError(
                f"{listing(others)} could each describe {file}. Copy the right one to "
                f"{file.parent / 'pipeline.config'}."
            )
        if others:
            return others[0]
    raise InputError(
        f"{file} is TensorFlow's, and no pipeline.config is near to say what its network is. Copy "
        f"the one that it was trained with to {file.parent}."
    )


def configured_spec(file: Path, pipeline_config: str | None = None) -> ModelSpec:
    """The model as its config states it, with no classes."""
    name, settings, _ = load_tensorflow_model(_config_of(file, pipeline_config))
    return tensorflow_spec(name, settings)


def tensorflow_spec(name: str, settings: Mapping[str, Any]) -> ModelSpec:
    parsed = parse_name(name)
    return ModelSpec.model_validate(
        {**parsed.family.defaults(parsed), **settings, "name": name, "classes": []}
    )


def fitted_to(spec: ModelSpec, variables: Variables) -> ModelSpec:
    """Where a config and a checkpoint differ, as some of the API's own do, the checkpoint wins.

    The classes are numbered from 1, and have no names.
    """
    shapes, changes = variables.shapes, dict[str, Any]()
    if spec.parsed_name.is_rcnn:
        slots = _shape(
            shapes, r"(SecondStageBoxPredictor/ClassPredictor|ClassPredictor_dense)/bias"
        )
        count = slots[0] - 1 if slots else 0
        first = _shape(
            shapes, r"(SecondStageBoxPredictor/Conv/weights|MaskPredictor_conv2d_0/kernel)"
        )
        if first and spec.rcnn.mask_convs > 1:
            spec = spec.changed(mask_channels=first[-1])
    else:
        owner = "" if spec.network.shared_head else r"(BoxPredictor|Convolutional\w+Head)_0/"
        slots = _shape(shapes, f"{owner}ClassPredictor/bias")
        values = _shape(shapes, f"{owner}Box(Encoding)?Predictor/bias")
        count = 0
        if slots and values and values[0] >= 4:
            count = slots[0] // (values[0] // 4) - spec.network.background_slot
        has_neck = spec.network.restored != "backbone"
        if has_neck and not spec.parsed_name.variant and not spec.network.shared_head:
            changes["separable_neck"] = bool(_shape(shapes, r".*_s2_\d+_depthwise.*"))
        if not spec.network.shared_head and spec.network.restored == "all":
            depthwise = _shape(shapes, f"{owner}ClassPredictor_depthwise/depthwise_.*")
            kernel = depthwise or _shape(shapes, f"{owner}ClassPredictor/(weights|kernel)") or (1,)
            changes |= {"separable_head": bool(depthwise), "head_kernel": min(kernel[0], 9)}
    for graph in graphs_of(variables.file):
        with suppress(InputError):  # A checkpoint needs no graph.
            changes["clips_before_nms"] = clips_before_suppression(graph)
            break
    classes = [Category(number, None) for number in range(1, min(count, MAX_CLASSES) + 1)]
    return spec.changed(classes=classes, tensorflow=spec.network.model_copy(update=changes))


def class_names(
    file: Path, count: int, labels: str | None, pipeline_config: str | None, reporter: Reporter
) -> list[Category]:
    """From `labels`, else the config's label map, else one of this many classes that lies near."""
    names = _names(Path(labels).expanduser()) if labels else None
    if names and max(names) > count:
        raise InputError(
            f"{labels} has ids up to {max(names):,}, and {file} has {plural(count, 'class')}. Name "
            "the label map that it was trained with."
        )
    configured = []
    with suppress(InputError):
        configured = load_tensorflow_model(_config_of(file, pipeline_config))[2]
    for candidate in () if names else (*configured, *_label_maps_near(file)):
        with suppress(InputError):
            # People keep a sample's num_classes, and train with a shorter label map.
            last = max(found := _names(candidate))
            if last == count or (last < count and candidate in configured):
                reporter.note(f"The classes are named by {candidate}. --labels FILE names another.")
                names = found
                break
    if not names and count == _COCO_SLOTS:
        reporter.note(f"{file} has 90 classes and no label map, so they are taken for COCO's.")
        names = {int(category.id): str(category) for category in COCO_CLASSES}
    numbers = range(1, count + 1)
    return [
        Category(number, names.get(number, str(number)) if names else None) for number in numbers
    ]


def _names(file: Path) -> dict[int, str]:
    found = read_class_list(file)
    shift = 0 if found.counts_from_one else 1
    return {item.id + shift: item.shown for item in found.items if not item.is_background}


def _label_maps_near(file: Path) -> Iterator[Path]:
    for folder in folders_near(file):
        for pattern in ("*.pbtxt", "data/*.pbtxt", "annotations/*.pbtxt"):
            maps = sorted(filter(os.path.isfile, folder.glob(pattern)))
            yield from (each for each in maps if each.stat().st_size < _LARGEST_LABEL_MAP)


def _shape(shapes: Shapes, pattern: str) -> tuple[int, ...]:
    """The shape of the first variable whose name ends so. Empty if there is none."""
    ending = re.compile(rf"(^|/){pattern}(es)?$")
    return next((shape for name, shape in shapes.items() if ending.search(name)), ())
