"""`freeze_variables`: patterns over TensorFlow's variable names, as patterns over ours."""

import re

from steadydet.config.blocks import Block
from steadydet.core.errors import brief
from steadydet.families.names import ModelName, parse_name

_FIRST, _SECOND = "FirstStageFeatureExtractor", "SecondStageFeatureExtractor"
_BODIES = ("InceptionV2", "InceptionV3", "InceptionResnetV2", "MobilenetV1", "MobilenetV2")
_RESNETS = ("resnet_v1_50", "resnet_v1_101", "resnet_v1_152")


def translate_freezing(training: Block) -> None:
    fields = ("freeze_variables", "update_trainable_variables")
    frozen, trained = ([text for text in training.all(field, str) if text] for field in fields)
    parts, chosen = _parts(parse_name(training.ledger.value("model"))), set()
    for field, patterns in zip(fields, (frozen, trained), strict=True):
        hits = {pattern: _matching(pattern, parts, training) for pattern in patterns}
        found = set().union(*hits.values())
        if unmatched := [brief(pattern) for pattern, own in hits.items() if not own]:
            note = f"{', '.join(unmatched)} names no whole part of this model. Use --set freeze=..."
            training.mark("unsupported", note, field)
        if field == fields[0]:
            chosen |= found
        elif patterns and not unmatched:
            chosen |= parts.keys() - found
    if chosen:
        training.put("freeze", sorted(chosen), *fields)
    training.mark("not-needed", "it freezes nothing.", *fields)


def _matching(pattern: str, parts: dict[str, list[str]], training: Block) -> set[str]:
    try:
        return {ours for ours, names in parts.items() if any(re.search(pattern, n) for n in names)}
    except re.error as error:
        raise training.error(f"{brief(pattern)} is not a regular expression ({error}).") from None


def _parts(name: ModelName) -> dict[str, list[str]]:
    """For each part of our model, names that its variables have in TensorFlow."""
    scope = _FIRST if name.is_rcnn else "FeatureExtractor"
    others = [f"{scope}/{body}/weights" for body in _BODIES]
    parts = {}
    if name.backbone.startswith("resnet"):
        stages = {"conv1": "conv1"} | {f"layer{n}": f"block{n}" for n in range(1, 5)}
        for ours, theirs in stages.items():
            own_scope = _SECOND if name.is_rcnn and ours == "layer4" else scope
            names = [f"{own_scope}/{resnet}/{theirs}/weights" for resnet in _RESNETS]
            if not (name.single_map and ours == "layer4"):
                parts[rf"^backbone\.body\.{ours}\."] = names + others * (own_scope == scope)
    else:
        parts[r"^backbone\.(body|features)\."] = others + [f"{scope}/{r}/weights" for r in _RESNETS]
    if not name.single_map:
        parts[r"^backbone\.(fpn|extra)\."] = [f"{scope}/fpn/weights"]
    if not name.is_rcnn:
        heads = ("BoxPredictor_0", "WeightSharedConvolutionalBoxPredictor")
        for ours, theirs in (("classification", "Class"), ("regression", "BoxEncoding")):
            parts[rf"^head\.{ours}_head\."] = [
                f"{head}/{theirs}Predictor/weights" for head in heads
            ]
        return parts
    second = [f"{_SECOND}/{resnet}/block4/weights" for resnet in _RESNETS]
    parts[r"^rpn\."] = ["Conv/weights", "FirstStageBoxPredictor/ClassPredictor/weights"]
    parts[r"^roi_heads\.box_head\."] = second + [f"{_SECOND}/{body}/weights" for body in _BODIES]
    for ours, theirs in (("cls_score", "Class"), ("bbox_pred", "BoxEncoding")):
        parts[rf"box_predictor\.{ours}\."] = [f"SecondStageBoxPredictor/{theirs}Predictor/weights"]
    if name.masks:
        parts[r"^roi_heads\.mask_"] = ["SecondStageBoxPredictor/Conv/weights"]
    return parts
