"""Make a detector: new, from a backbone, from torchvision's weights, or from our checkpoint."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import timm
import torch
from torch import Tensor
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

from steadydet.core.classes import Category, match_classes
from steadydet.core.errors import InputError, plural
from steadydet.core.problems import Say
from steadydet.models.backbone import timm_settings
from steadydet.models.detector import Detector
from steadydet.models.rcnn import Rcnn
from steadydet.models.spec import LIGHT_SETTINGS, ModelName, ModelSpec
from steadydet.models.weight_files import Weights

_CLASS_SCORES = "roi_heads.box_predictor.cls_score.weight"
_CLASS_LAYERS = ("roi_heads.box_predictor.", "roi_heads.mask_predictor.mask_fcn_logits.")
_MASK_LAYERS = "roi_heads.mask_"
_BLOCKS_IN_THIRD_STAGE = {
    (2, False): "r18",
    (6, False): "r34",
    (6, True): "r50",
    (23, True): "r101",
}


def is_detector(weights: Weights) -> bool:
    return _CLASS_SCORES in weights.tensors


def weight_spread(weights: Weights) -> float:
    """The median standard deviation of the layers' weights."""
    layers = [t for t in weights.tensors.values() if t.ndim > 1 and t.is_floating_point()]
    return statistics.median([float(layer.std()) for layer in layers] or [0.0])


def spec_of(weights: Weights) -> ModelSpec:
    """Our checkpoints say what they are; a torchvision state dict shows it in its keys."""
    if weights.spec:
        return weights.spec
    tensors = weights.tensors
    third_stage = {key.split(".")[3] for key in tensors if key.startswith("backbone.body.layer3.")}
    bottleneck = "backbone.body.layer3.0.conv3.weight" in tensors
    backbone = _BLOCKS_IN_THIRD_STAGE.get((len(third_stage), bottleneck))
    if not is_detector(weights) or not backbone:
        raise InputError(
            f"{weights.path} is neither a steadydet checkpoint nor the state dict of "
            "torchvision's Faster or Mask R-CNN with a ResNet and an FPN."
        )
    family = "mask" if any(key.startswith(_MASK_LAYERS) for key in tensors) else "faster"
    v2 = "rpn.head.conv.1.0.weight" in tensors
    slots = len(tensors[_CLASS_SCORES])
    coco = MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    return ModelSpec(
        name=f"{family}-rcnn-{backbone}{'-v2' * v2}",
        classes=[Category(n, coco[n] if slots == len(coco) else None) for n in range(1, slots)],
        size=(800, 1333),
        head_norm="frozen" if v2 else "none",
        # The published v1 weights, which have the old key layout, were trained with no epsilon.
        norm_eps=0.0 if "rpn.head.conv.weight" in tensors else None,
    )


def training_spec(
    name: ModelName,
    classes: Sequence[Category],
    start: Weights | None,
    settings: Mapping[str, Any],
) -> ModelSpec:
    """A pretrained detector keeps its own shape and norms. `settings` override both."""
    chosen = {"name": name.text, "classes": list(classes), **settings}
    if start and is_detector(start):
        spec = spec_of(start)
        source = spec.parsed_name
        if (source.backbone, source.v2) != (name.backbone, name.v2):
            raise InputError(
                f"{start.path} holds {spec.name}, not {name.text}. Pass --model {spec.name}."
            )
        return spec.changed(**chosen)
    preprocessing = timm_settings(name)
    defaults = {
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "backbone_norm": "frozen" if start else "group",
        "head_norm": "group",
        "shared_rows": True,
        "whole_pixel_masks": False,
        "freeze_stem": start is not None,
    }
    return ModelSpec.model_validate(defaults | (LIGHT_SETTINGS if name.light else {}) | chosen)


def build(spec: ModelSpec, start: Weights | None, seed: int, say: Say) -> Detector:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if start and not is_detector(start):
            _check_backbone(spec.parsed_name, start)
            return Rcnn(spec, start.path)
        model = Rcnn(spec)
    if start:
        _transfer(model, start, say)
    return model


def _check_backbone(name: ModelName, weights: Weights) -> None:
    # For some networks timm loads whatever fits, even nothing, without a word.
    with torch.device("meta"):
        expected = timm.create_model(name.backbone).state_dict()
    if 2 * len(expected.keys() & weights.tensors.keys()) < len(expected):
        raise InputError(
            f"{weights.path} holds neither an R-CNN nor timm's {name.backbone}. "
            "Name the matching --model, or other --weights."
        )


def _transfer(model: Rcnn, weights: Weights, say: Say) -> None:
    source = spec_of(weights)
    tensors = dict(weights.tensors)
    if source.masks and not model.spec.masks:
        tensors = {key: value for key, value in tensors.items() if not key.startswith(_MASK_LAYERS)}
    if source.classes != model.spec.classes:
        slots = _inherited_slots(model.spec.classes, source.classes)
        fresh = model.state_dict()
        for key in tensors.keys() & fresh.keys():
            if key.startswith(_CLASS_LAYERS):
                tensors[key] = _class_rows(fresh[key], tensors[key], slots, len(source.classes) + 1)
        new = len(model.spec.classes) + 1 - len(slots)
        say(
            f"Kept everything from {weights.path} but the last layers' rows for "
            f"{plural(new, 'new class')}; {len(slots) - 1:,} that it knows keep theirs."
        )
    try:
        missing, unexpected = model.load_state_dict(tensors, strict=False)
    except RuntimeError as error:
        missing, unexpected = [], [line.strip() for line in str(error).splitlines()[1:]]
    if model.spec.masks and not source.masks:
        missing = [key for key in missing if not key.startswith(_MASK_LAYERS)]
        say(f"{weights.path} has no mask head, so that starts new.")
    if missing or unexpected:
        fault = f"it lacks {missing[0]}" if missing else f"this does not fit: {unexpected[0]}"
        raise InputError(
            f"{weights.path} does not match {model.spec.name} ({fault}). "
            "Remove the rcnn.* settings that change its shape, or choose other --weights."
        )


def _inherited_slots(ours: Sequence[Category], theirs: Sequence[Category]) -> dict[int, int]:
    """For our slots, those of the source with the same meaning. Slot 0 is the background."""
    matches = match_classes(ours, theirs)
    if len(ours) == len(theirs) and theirs[0].name is None:
        matches = list(range(len(ours)))
    return {0: 0} | {slot: found + 1 for slot, found in enumerate(matches, 1) if found >= 0}


def _class_rows(fresh: Tensor, source: Tensor, slots: dict[int, int], source_slots: int) -> Tensor:
    rows = len(source) // source_slots
    if fresh.shape[1:] != source.shape[1:]:
        return source  # Loading it reports the mismatch.
    merged = fresh.clone()
    for ours, theirs in slots.items():
        merged[ours * rows : (ours + 1) * rows] = source[theirs * rows : (theirs + 1) * rows]
    return merged
