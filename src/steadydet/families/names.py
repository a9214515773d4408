"""Read model names: a family, a backbone, and sometimes a variant."""

import re
from contextlib import suppress
from difflib import get_close_matches

from steadydet.core.errors import InputError, did_you_mean
from steadydet.families.family import ModelName
from steadydet.families.table import FAMILIES

_BACKBONES = {f"r{depth}": f"resnet{depth}" for depth in (18, 34, 50, 101, 152)}
_BACKBONES |= {"mobilenetv1": "mobilenetv1_100", "mobilenetv2": "mobilenetv2_100"}
_BACKBONES |= {"mobilenetv3": "mobilenetv3_large_100"}
_BACKBONES |= {"hgnetv2l": "hgnetv2_b4", "hgnetv2x": "hgnetv2_b5", "hgnetv2h": "hgnetv2_b6"}
_NANO_BACKBONE = "mobilenetv4_conv_small"
_VARIANTS = {variant for family in FAMILIES.values() for variant in family.variants}
_LONGEST_FIRST = sorted(FAMILIES, key=len, reverse=True)  # One name may start another.
_NAME = re.compile(rf"({'|'.join(_LONGEST_FIRST)})-(.+?)(?:-({'|'.join(_VARIANTS)}))?")
COCO_MODELS = {
    f"{family.name}-{rest}": source
    for family in FAMILIES.values()
    for rest, source in family.pretrained.items()
}
_SUGGESTED_NAMES = {
    *(
        f"{family.name}-{rest}"
        for family in FAMILIES.values()
        for rest in family.fixed_models or ("r18", "r34", "r101")
    ),
    *(f"{family.name}-nano" for family in FAMILIES.values() if "nano" in family.variants),
    *COCO_MODELS,
}


def parse_name(text: str) -> ModelName:
    match = _NAME.fullmatch(text)
    if not match or match[3] not in (None, *FAMILIES[match[1]].variants):
        raise unknown_model(text)
    family = FAMILIES[match[1]]
    if (known := family.fixed_models) and text[len(family.name) + 1 :] not in known:
        raise InputError(f"Unknown model {text!r}. After {family.name}- comes: {', '.join(known)}.")
    if text == f"{family.name}-nano" and "nano" in family.variants:
        return ModelName(text, family, _NANO_BACKBONE, "nano")
    return ModelName(text, family, _BACKBONES.get(match[2], match[2]), match[3])


def name_for(family: str, timm_name: str) -> ModelName:
    short = next((short for short, long in _BACKBONES.items() if long == timm_name), timm_name)
    return parse_name(f"{family}-{short}")


def coco_source(name: ModelName) -> str | None:
    """The torchvision builder or the hub name that has this model's COCO weights, if any."""
    sources = COCO_MODELS.items()
    return next((source for text, source in sources if parse_name(text)[1:] == name[1:]), None)


def published_model(text: str) -> ModelName:
    """For a MODEL that is neither a path nor a hub name."""
    with suppress(InputError):
        if coco_source(name := parse_name(text)):
            return name
    if text in _SUGGESTED_NAMES:
        raise InputError(
            f"{text} has no published weights, so train it first, with --model {text}. These have "
            f"them: {', '.join(COCO_MODELS)}."
        )
    is_path = re.search(r"[/\\.]", text)
    raise InputError(
        f"{text} does not exist.{did_you_mean(text, () if is_path else COCO_MODELS)} Name a run "
        "folder, a checkpoint, a weights file, a hub model as owner/name, or a published model "
        "such as detr-r50."
    )


def unknown_model(text: str) -> InputError:
    choices = _SUGGESTED_NAMES
    if rest := _after_family(text):  # A long family's name would make any two backbones look alike.
        choices = {name for name in choices if get_close_matches(rest, [_after_family(name)])}
    return InputError(
        f"Unknown model {text!r}.{did_you_mean(text, choices)} A name is a family "
        f"({', '.join(FAMILIES)}), a dash, and a backbone ({', '.join(_BACKBONES)}, or a timm "
        "model's name), like mask-rcnn-r50. docs/models.md has the variants."
    )


def _after_family(text: str) -> str:
    match = _NAME.fullmatch(text)
    return text[match.start(2) :] if match else ""
