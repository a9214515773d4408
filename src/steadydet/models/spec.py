"""Model names, and the description from which a model is rebuilt. Imports no torch."""

import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open

from steadydet.core.classes import Category
from steadydet.core.errors import InputError, did_you_mean
from steadydet.core.files import parse_versioned_json
from steadydet.core.resize import Mode, Resize

Norm = Literal["frozen", "group", "none"]

WEIGHTS_FILE = "model.safetensors"
SPEC_KEY = "steadydet"  # In that file's metadata.
_RESNETS = {"r18": "resnet18", "r34": "resnet34", "r50": "resnet50", "r101": "resnet101"}
_NAME = re.compile(r"(mask|faster)-rcnn-(.+?)(-v2)?")
_LIGHT_BACKBONES = ("resnet18", "resnet34")
KNOWN_NAMES = [
    f"{family}-rcnn-{backbone}"
    for family in ("mask", "faster")
    for backbone in (*_RESNETS, "r50-v2")
]


class ModelName(NamedTuple):
    text: str
    masks: bool
    backbone: str  # timm's name.
    v2: bool

    @property
    def light(self) -> bool:
        """torchvision's FPN and heads would cost several times what these backbones do."""
        return self.backbone.partition(".")[0] in _LIGHT_BACKBONES and not self.v2

    @property
    def has_coco_weights(self) -> bool:
        return self.backbone == "resnet50"

    @property
    def default_size(self) -> tuple[int, int]:
        return (512, 864) if self.light else (800, 1333)

    def resizing(self, size: tuple[int, int], mode: Mode | None) -> Resize:
        return Resize(size, mode or "fit")


def parse_name(text: str) -> ModelName:
    match = _NAME.fullmatch(text)
    if not match:
        raise unknown_model(text)
    return ModelName(text, match[1] == "mask", _RESNETS.get(match[2], match[2]), bool(match[3]))


def unknown_model(text: str) -> InputError:
    return InputError(
        f"Unknown model {text!r}.{did_you_mean(text, KNOWN_NAMES)} Choose from "
        f"{', '.join(KNOWN_NAMES)}; or follow mask-rcnn- or faster-rcnn- with a timm model's name."
    )


class ModelSpec(BaseModel):
    """Stored in every checkpoint. The defaults are torchvision's."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    name: str
    classes: list[Category]
    size: tuple[int, int]
    resize: Mode | None = None
    max_dets: int = 100
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    backbone_norm: Norm = "frozen"
    head_norm: Norm = "none"
    norm_eps: float | None = None  # Overrides each frozen layer's own.
    freeze_stem: bool = True
    channels: int = 256
    box_features: int = 1024
    anchor_size: int = 32
    rois: int = 512
    mask_rois: int = 128
    train_proposals: int = 2000
    proposals: int = 1000
    score_threshold: float = 0.05
    nms_iou: float = 0.5
    shared_rows: bool = False  # See `RegionHeads`.
    whole_pixel_masks: bool = True  # See `core.paste`.

    @property
    def parsed_name(self) -> ModelName:
        return parse_name(self.name)

    @property
    def masks(self) -> bool:
        return self.parsed_name.masks

    @property
    def resizing(self) -> Resize:
        return self.parsed_name.resizing(self.size, self.resize)

    def changed(self, **settings: Any) -> "ModelSpec":
        return self.model_copy(update=settings)


LIGHT_SETTINGS = {"channels": 128, "mask_rois": 32}


def stored_spec(path: Path) -> ModelSpec | None:
    """The spec in one of our checkpoints; None for any other file."""
    try:
        with safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(SPEC_KEY)
        return ModelSpec.model_validate(parse_versioned_json(text, path, 1)) if text else None
    except (OSError, SafetensorError):
        return None
    except ValidationError:
        raise InputError(f"{path} describes a model unknown here. Upgrade steadydet.") from None
