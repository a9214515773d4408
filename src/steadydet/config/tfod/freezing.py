"""Translate `freeze_variables`, patterns of TensorFlow's variable names, into our patterns."""

import re

from steadydet.config.blocks import Block
from steadydet.core.errors import brief
from steadydet.families.family import ModelName
from steadydet.families.names import parse_name

_FIRST, _SECOND = "FirstStageFeatureExtractor", "SecondStageFeatureExtractor"
_BODIES = ("InceptionV2", "InceptionV3", "InceptionResnetV2", "MobilenetV1", "MobilenetV2")
_RESNETS = ("resnet_v1_50", "resnet_v1_101", "resnet_v1_152")


def translate_freezing(training: Block) -> None:
    fields = ("freeze_variables", "update_trainable_variables")
    parts, frozen = _parts(parse_name(training.setting("model"))), set()
    for field in fields:
        patterns = list(filter(None, training.all(field, str)))
        hits = {pattern: _matching(pattern, parts, training) for pattern in patterns}
        matched = set().union(*hits.values())
        if unmatched := [brief(pattern) for pattern in hits if not hits[pattern]]:
            note = f"{', '.join(unmatched)} names no whole part of this model. Use --set freeze=..."
            training.mark("unsupported", note, field)
        if field == fields[0]:
            frozen |= matched
        elif patterns and not unmatched:
            frozen |= parts.keys() - matched
    if frozen:
        training.put("freeze", sorted(frozen), *fields)
    training.mark("not-needed", "this freezes nothing.", *fields)


def _matching(pattern: str, parts: dict[str, list[str]], training: Block) -> set[str]:
    try:
        return {part for part, names in parts.items() if any(re.search(pattern, n) for n in names)}
    except re.error as error:
        raise training.error(f"{brief(pattern)} is not a regular expression ({error}).") from None


def _parts(name: ModelName) -> dict[str, list[str]]:
    """Map the pattern of each part of our model to names that its variables have in TensorFlow."""
    scope = _FIRST if name.is_rcnn else "FeatureExtractor"
    others = [f"{scope}/{body}/weights" for body in _BODIES]
    parts = {}
    if name.backbone.startswith("resnet"):
        stages = {"conv1": "conv1"} | {f"layer{n}": f"block{n}" for n in range(1, 5)}
        for part, tf_name in stages.items():
            stage_scope = _SECOND if name.is_rcnn and part == "layer4" else scope
            names = [f"{stage_scope}/{resnet}/{tf_name}/weights" for resnet in _RESNETS]
            if not (name.single_map and part == "layer4"):
                parts[rf"^backbone\.body\.{part}\."] = names + others * (stage_scope == scope)
    else:
        parts[r"^backbone\.(body|features)\."] = others + [f"{scope}/{r}/weights" for r in _RESNETS]
    if not name.single_map:
        parts[r"^backbone\.(fpn|extra)\."] = [f"{scope}/fpn/weights"]
    if not name.is_rcnn:
        heads = ("BoxPredictor_0", "WeightSharedConvolutionalBoxPredictor")
        for part, tf_name in (("classification", "Class"), ("regression", "BoxEncoding")):
            parts[rf"^head\.{part}_head\."] = [
                f"{head}/{tf_name}Predictor/weights" for head in heads
            ]
        return parts
    second = [f"{_SECOND}/{resnet}/block4/weights" for resnet in _RESNETS]
    parts[r"^rpn\."] = ["Conv/weights", "FirstStageBoxPredictor/ClassPredictor/weights"]
    parts[r"^roi_heads\.box_head\."] = second + [f"{_SECOND}/{body}/weights" for body in _BODIES]
    for part, tf_name in (("cls_score", "Class"), ("bbox_pred", "BoxEncoding")):
        parts[rf"box_predictor\.{part}\."] = [f"SecondStageBoxPredictor/{tf_name}Predictor/weights"]
    if name.family.masks:
        parts[r"^roi_heads\.mask_"] = ["SecondStageBoxPredictor/Conv/weights"]
    return parts
