"""Make a detector: new, from a backbone, from torchvision's weights, or from our checkpoint."""

import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steadydet.core.classes import Category, match_classes
from steadydet.core.errors import InputError, brief, plural
from steadydet.core.reporter import Reporter
from steadydet.families.names import ModelName
from steadydet.models.backbone import check_backbone, timm_settings
from steadydet.models.detector import Detector
from steadydet.models.detr import start as detr_start
from steadydet.models.norms import widen_groups
from steadydet.models.one_stage.fcos import Fcos
from steadydet.models.one_stage.retinanet import RetinaNet
from steadydet.models.one_stage.ssd import Ssd
from steadydet.models.rcnn.network import Rcnn
from steadydet.models.spec import ModelSpec, family_settings
from steadydet.models.weights.files import Weights
from steadydet.models.weights.torchvision_files import MASK_LAYERS, holds_detector, stock_spec

_FAMILIES: dict[str, Callable[[ModelSpec, Path | None], Detector]] = {
    "mask-rcnn": Rcnn,
    "faster-rcnn": Rcnn,
    "retinanet": RetinaNet,
    "fcos": Fcos,
    "ssd": Ssd,
    "ssdlite": Ssd,
}
_LIGHT_SETTINGS = {"channels": 128, "mask_rois": 32, "group_width": 16, "dice_weight": 2.0}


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
        f"{weights.path} is neither a steadydet checkpoint, a DETR or an RT-DETR, nor the state "
        "dict of torchvision's Faster R-CNN, Mask R-CNN, RetinaNet or FCOS on a ResNet, or of its "
        "SSD or SSDLite."
    )


def training_spec(
    name: ModelName,
    classes: Sequence[Category],
    start: Weights | None,
    settings: Mapping[str, Any],
) -> ModelSpec:
    """A pretrained detector keeps its own shape and norms. `settings` override both."""
    chosen = {"name": name.text, "classes": list(classes), **model_settings(settings)}
    if start and is_detector(start):
        spec = spec_of(start)
        source = spec.parsed_name
        are_kin = (source.is_rcnn and name.is_rcnn) or (source.is_rtdetr and name.is_rtdetr)
        same_family = source.family == name.family or are_kin
        if not same_family or (source.backbone, source.variant) != (name.backbone, name.variant):
            raise InputError(
                f"{start.path} holds {spec.name}, not {name.text}. Pass --model {spec.name}."
            )
        if name.family == "rtdetr":
            chosen["sampling"] = "default"
        return spec.changed(**(detr_start.FINE_TUNING if name.is_detr else {}) | chosen)
    if name.is_detr:
        return ModelSpec.model_validate(detr_start.new_settings(name, start) | chosen)
    preprocessing = timm_settings(name)
    defaults: dict[str, Any] = {
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "backbone_norm": "frozen" if start else "group",
        "head_norm": "group",
        "shared_rows": True,
        "whole_pixel_masks": False,
        "freeze_stem": start is not None,
    }
    defaults |= {"box_loss": "giou"} | (_LIGHT_SETTINGS if name.light else {})
    return ModelSpec.model_validate(defaults | family_settings(name) | chosen)


def model_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in detr_start.ABOUT_LABELS}


def build(spec: ModelSpec, start: Weights | None, seed: int, reporter: Reporter) -> Detector:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if spec.parsed_name.is_detr:
            return detr_start.build_detr(spec, start, reporter)
        family = _FAMILIES[spec.parsed_name.family]
        backbone_weights = None
        if start and not is_detector(start):
            check_backbone(spec.parsed_name, start.path, start.tensors)
            backbone_weights = start.path
        model = family(spec, backbone_weights)
    if spec.group_width:
        widen_groups(model, spec.group_width)
    if start and not backbone_weights:
        _transfer(model, start, reporter)
    return model


def freeze(model: Detector, patterns: Sequence[str]) -> None:
    """Stop training the parameters in whose names a pattern is found."""
    named = [(model.pattern_name(name), own) for name, own in model.named_parameters()]
    for pattern in patterns:
        if not (matching := [own for name, own in named if re.search(pattern, name)]):
            parts = dict.fromkeys(".".join(name.split(".")[:2]) for name, _ in named)
            raise InputError(
                f"freeze = {brief(pattern)} matches no parameter. Their names start with: "
                f"{', '.join(parts)}."
            )
        for parameter in matching:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for _, parameter in named):
        raise InputError("freeze leaves no parameter to train. Narrow its patterns.")


def _transfer(model: Detector, weights: Weights, reporter: Reporter) -> None:
    source = spec_of(weights)
    tensors, kept = dict(weights.tensors), None
    if source.masks and not model.spec.masks:
        tensors = {key: value for key, value in tensors.items() if not key.startswith(MASK_LAYERS)}
    if source.classes != model.spec.classes:
        background, fresh = model.has_background, model.state_dict()
        slots = _inherited_slots(model.spec.classes, source.classes, background)
        counts = len(model.spec.classes) + background, len(source.classes) + background
        by_anchor = not source.parsed_name.is_rcnn
        for key in tensors.keys() & fresh.keys():
            if key.startswith(model.class_layers):
                tensors[key] = _class_rows(fresh[key], tensors[key], slots, counts, by_anchor)
        kept = (
            f"Kept everything from {weights.path} but the last layers' rows for "
            f"{plural(counts[0] - len(slots), 'new class')}; {len(slots) - background:,} that it "
            "knows keep theirs."
        )
    try:
        missing, unexpected = model.load_state_dict(tensors, strict=False)
    except RuntimeError as error:
        missing, unexpected = [], [line.strip() for line in str(error).splitlines()[1:]]
    if model.spec.masks and not source.masks:
        missing = [key for key in missing if not key.startswith(MASK_LAYERS)]
        reporter.note(f"{weights.path} has no mask head, so that starts new.")
    if missing or unexpected:
        fault = f"it lacks {missing[0]}" if missing else f"this does not fit: {unexpected[0]}"
        raise InputError(
            f"{weights.path} does not match {model.spec.name} ({fault}). "
            f"Remove the {source.parsed_name.section}.* settings that change its shape, or "
            f"choose other --weights. With a pipeline.config, add --model {model.spec.name}."
        )
    if kept:
        reporter.note(kept)


def _inherited_slots(
    ours: Sequence[Category], theirs: Sequence[Category], background: bool
) -> dict[int, int]:
    """For our slots, those of the source with the same meaning. The background's is the first."""
    matches = match_classes(ours, theirs)
    unused = len(theirs) - len(ours)  # People often leave label 0 empty where it is a class.
    if theirs[0].name is None and unused in (0, not background):
        matches = list(range(unused, len(theirs)))
    slots = {slot + background: at + background for slot, at in enumerate(matches) if at >= 0}
    return slots | ({0: 0} if background else {})


def _class_rows(
    fresh: Tensor, source: Tensor, slots: dict[int, int], counts: tuple[int, int], by_anchor: bool
) -> Tensor:
    """A layer has some rows for each slot, or all the slots for each anchor."""
    if fresh.shape[1:] != source.shape[1:] or len(fresh) * counts[1] != len(source) * counts[0]:
        return source  # Loading it reports the mismatch.
    merged = fresh.clone()
    ours, theirs = (
        rows.unflatten(0, (-1, count)).transpose(0, 1)
        if by_anchor
        else rows.unflatten(0, (count, -1))
        for rows, count in zip((merged, source), counts, strict=True)
    )
    ours[list(slots)] = theirs[list(slots.values())].to(ours.dtype)
    return merged
