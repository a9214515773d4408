"""Make a detector: new, from a backbone, from torchvision's weights, or from our checkpoint."""

import re
import statistics
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

import torch

from steadydet.core.classes import Category
from steadydet.core.errors import InputError, brief, listing, pip_install
from steadydet.core.reporter import Reporter
from steadydet.families.family import ModelName
from steadydet.models.detector import Detector
from steadydet.models.norms import widen_groups
from steadydet.models.spec import ModelSpec
from steadydet.models.weights.files import Weights
from steadydet.models.weights.torchvision_files import holds_detector, stock_spec
from steadydet.models.weights.transfer import transfer

_LABEL_SETTINGS = ("num_classes", "class_ids")  # These describe a weights file, not the model.


def network_class(name: ModelName) -> type[Detector]:
    family = name.family
    if not all(map(find_spec, family.extra_imports)):
        install = pip_install(f'"steadydet[{family.extra}]"')
        raise InputError(f"{name.text} needs {' and '.join(family.extra_imports)}. Run: {install}")
    return resolve_name(family.network)


def is_detector(weights: Weights) -> bool:
    return bool(weights.spec) or holds_detector(weights.tensors)


def weight_spread(weights: Weights) -> float:
    """The median standard deviation of the layers' weights."""
    layers = [t for t in weights.tensors.values() if t.ndim > 1 and t.is_floating_point()]
    return statistics.median([float(layer.std()) for layer in layers] or [0.0])


def spec_of(weights: Weights) -> ModelSpec:
    """Our checkpoints say what they are; a torchvision state dict shows it in its keys."""
    if spec := weights.spec or stock_spec(weights.tensors):
        return spec
    raise InputError(
        f"{weights.path} is neither a steadydet checkpoint, a DETR, RT-DETR or RF-DETR, nor the "
        "state dict of torchvision's Faster R-CNN, Mask R-CNN, RetinaNet or FCOS on a ResNet, or "
        "of its SSD or SSDLite."
    )


def training_spec(
    name: ModelName,
    classes: Sequence[Category],
    start: Weights | None,
    settings: Mapping[str, Any],
) -> ModelSpec:
    """A pretrained detector keeps its own shape and norms. `settings` override both."""
    chosen = {key: value for key, value in settings.items() if key not in _LABEL_SETTINGS}
    chosen = {"name": name.text, "classes": list(classes)} | chosen
    if not (start and is_detector(start)):
        defaults = network_class(name).new_settings(name, start.tensors if start else None)
        return ModelSpec.model_validate(defaults | chosen)
    spec, family = spec_of(start), name.family
    source = spec.parsed_name
    is_related = source.family.name in (family.name, *family.starts_from)
    if not is_related or (source.backbone, source.variant) != (name.backbone, name.variant):
        raise InputError(
            f"{start.path} holds {spec.name}, not {name.text}. Pass --model {spec.name}."
        )
    chosen.pop("tensorflow", None)  # The weights know their own network best.
    return spec.changed(**{**family.fine_tuning, **chosen})


def build(spec: ModelSpec, start: Weights | None, seed: int, reporter: Reporter) -> Detector:
    network = network_class(spec.parsed_name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if start and not is_detector(start):
            model = network.on_backbone(spec, start.path, start.tensors)
        else:
            model = network(spec, None)
            if start:
                transfer(model, start, spec_of(start), reporter)
    if spec.group_width:
        widen_groups(model, spec.group_width)
    return model


def freeze(model: Detector, patterns: Sequence[str]) -> None:
    """Stop training the parameters in whose names a pattern is found."""
    named = [(model.pattern_name(name), parameter) for name, parameter in model.named_parameters()]
    for pattern in patterns:
        if not (matching := [parameter for name, parameter in named if re.search(pattern, name)]):
            parts = dict.fromkeys(".".join(name.split(".")[:2]) for name, _ in named)
            raise InputError(
                f"freeze = {brief(pattern)} matches no parameter. Their names start with: "
                f"{', '.join(parts)}."
            )
        for parameter in matching:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for _, parameter in named):
        raise InputError("freeze leaves no parameter to train. Narrow its patterns.")


def report_frozen_untrained(
    model: Detector, patterns: Sequence[str], start: Weights | None, reporter: Reporter
) -> None:
    """Warn of parameters that `freeze` keeps at their random starting values."""
    pretrained = set(model.backbone_parameters()) if start else set()
    source = spec_of(start) if start and is_detector(start) else None
    new_layers = model.mask_layers if source and not source.masks else ()
    if source and len(model.known_classes(source.classes)) < len(model.spec.classes):
        new_layers += model.class_layers
    new_layers += start.untrained if start else ()
    parts: dict[str, None] = {}
    for name, parameter in model.named_parameters():
        is_new = (
            any(layer in name for layer in new_layers) if source else parameter not in pretrained
        )
        shown = model.pattern_name(name)
        if is_new and any(re.search(pattern, shown) for pattern in patterns):
            parts[".".join(shown.split(".")[:2])] = None
    if parts:
        reporter.note(
            f"Warning: freeze also holds layers that start untrained, so they stay random: "
            f"{listing(list(parts))}. Narrow its patterns to the pretrained layers."
        )
